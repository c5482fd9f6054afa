import asyncio
import signal
from collections import Counter

import httpx
import pytest
from msgspec.structs import replace

from loadtest.servers import serve, wait_until
from scheduler_bridge import prefix_hashes
from scheduler_bridge.client.affinity import MAX_TURNS_WITHOUT_QUERY
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.link import Link
from scheduler_bridge.protocol import Constraint
from tests.bridge.rig import Reply, Rig, ask, prompt, smol, until

SYSTEM = prompt(0, 4000)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("b")) as rig:
        yield rig.several(4, "--sim-token-ms", 1)


@pytest.fixture
async def gateways(rig, four):
    fleets = [await rig.fleet(*four) for _ in range(2)]
    assert await fleets[0].call("flush_cache") == [True] * 4
    return fleets


@pytest.mark.parametrize("turn_tokens", [6, 300])
async def test_conversations_with_one_system_prompt_spread_and_then_stay(gateways, turn_tokens):
    histories, homes = [SYSTEM] * 12, [set() for _ in range(12)]
    for turn in range(3):
        for index in range(12):
            histories[index] = prompt([index, turn, 1], turn_tokens, after=histories[index])
            homes[index].add((await ask(gateways[(index + turn) % 2], histories[index], 1)).address)
    assert [len(each) for each in homes] == [1] * 12
    assert sorted(Counter(each.pop() for each in homes).values()) == [3, 3, 3, 3]


async def test_a_burst_of_first_turns_is_spread_evenly(gateways):
    await ask(gateways[0], prompt(99, after=SYSTEM))
    asks = (ask(gateways[0], prompt(seed, after=SYSTEM), 50) for seed in range(1, 41))
    counts = Counter(reply.address for reply in await asyncio.gather(*asks))
    assert len(counts) == 4 and max(counts.values()) <= 13


async def test_a_header_keeps_unrelated_prompts_together_for_its_owner_alone(gateways):
    mine = [await ask(gateways[seed % 2], prompt(seed), conversation="c", owner="a") for seed in range(6)]
    assert len({reply.address for reply in mine}) == 1
    assert (await ask(gateways[0], prompt(9), conversation="c", owner="b")).address != mine[0].address


async def test_a_flush_makes_the_routers_forget_too(gateways):
    first = await ask(gateways[0], SYSTEM)
    await gateways[1].call("flush_cache")
    [report] = await first.stream.placement.link.call("survey", trail={"rungs": []})
    assert report == {}


def test_agents_headers_are_followed_through_several_workers(four):
    flags = [flag for each in four for flag in ("--scheduler", each.address)]
    with serve("--model", smol().folder, "--workers", 2, *flags) as server:

        def states():
            return [each["state"] for each in httpx.get(f"{server.url}/server_info").json()["schedulers"]]

        wait_until(lambda: all(states() == ["ready"] * 4 for _ in range(6)))
        for header in ("x-claude-code-session-id", "thread-id", "x-session-affinity"):
            used = set()
            for turn in range(5):
                body = {"text": f"{header} {turn} unrelated", "sampling_params": {"max_new_tokens": 1}}
                response = httpx.post(f"{server.url}/generate", json=body, headers={header: header})
                used.add(server.record(response.headers["x-request-id"])["scheduler"])
            assert len(used) == 1


async def test_a_conversation_leaves_a_scheduler_with_a_long_prefill_ahead(rig):
    pair = rig.several(2, "--sim-prefill-tokens-per-s", 20_000, "--context-length", 500_000)
    fleet = await rig.fleet(*pair)
    first = await ask(fleet, prompt(1, 2000))
    assert (await ask(fleet, prompt(2, after=prompt(1, 2000)))).address == first.address
    await Reply(await rig.fleet(first.address), prompt(3, 400_000)).opened()
    assert (await ask(fleet, prompt(2, 100, after=prompt(1, 2000)))).address != first.address


@pytest.fixture
def cache_queries(monkeypatch):
    asked, calling = [], Link.calling

    def counted(link, method, **arguments):
        asked.append(method)
        return calling(link, method, **arguments)

    monkeypatch.setattr(Link, "calling", counted)
    return asked


async def test_a_growing_conversation_stays_with_few_cache_queries_and_other_gateways_find_it(
    gateways, cache_queries
):
    ids, homes = prompt(7, 7000), set()
    for turn in range(MAX_TURNS_WITHOUT_QUERY + 2):
        homes.add((await ask(gateways[0], ids[: 3000 + 300 * turn], 1, buffer_number=1)).address)
    assert cache_queries == ["survey"] * 2 * 4
    assert homes == {(await ask(gateways[1], ids, 1)).address}


async def test_a_scheduler_that_tells_no_backlog_is_queried_at_every_turn(
    gateways, cache_queries, monkeypatch
):
    handle = Link._handle

    def as_released(link, message):
        handle(link, message)
        link.load = replace(link.load, backlog_tokens=None)

    monkeypatch.setattr(Link, "_handle", as_released)
    for turn in range(3):
        await ask(gateways[0], SYSTEM[: 3000 + 300 * turn], 1, buffer_number=1)
    assert len(cache_queries) == 3 * 4


def test_digests_that_grow_with_a_conversation_equal_fresh_ones():
    growing = prefix_hashes.PrefixHasher("salt")
    for length in (1, 64, 65, 3000, 129, 3001, 4000):
        assert growing.hashes(SYSTEM[:length]) == prefix_hashes.hash_prefixes(SYSTEM[:length], "salt")


async def test_a_growing_conversation_hears_of_another_gateways_long_prefill_and_leaves(rig):
    pair = rig.several(2, "--sim-prefill-tokens-per-s", 20_000, "--context-length", 500_000)
    fleet, ids = await rig.fleet(*pair), prompt(1, 2200)
    first = await ask(fleet, ids[:2000], buffer_number=1)
    assert (await ask(fleet, ids[:2100], buffer_number=1)).address == first.address
    await Reply(await rig.fleet(first.address), prompt(3, 400_000)).opened()
    await until(lambda: any((link.load.backlog_tokens or 0) > 100_000 for link in fleet.links))
    assert (await ask(fleet, ids, buffer_number=1)).address != first.address


async def test_cap_context_and_capabilities_each_steer_a_request(rig, monkeypatch):
    monkeypatch.setattr("scheduler_bridge.client.routing.CACHE_QUERY_TIMEOUT_S", 10)  # a late one is avoided
    cap = "--cuda-graph-prefill-max-context"
    small = rig.start(cap, 256, wait=False)
    short = rig.start(cap, 1024, "--context-length", 1024, odd={"ODD_LACKS": "constraints"})
    fleet = await rig.fleet(small, short)
    for seed in range(4):
        assert (await ask(fleet, prompt(seed, 600))).address == short.address
        assert (await ask(fleet, prompt(seed, 1100))).address == small.address
        constraint = Constraint("json_schema", "{}")
        assert (await ask(fleet, prompt(seed + 9, 600), constraint=constraint)).address == small.address
    with pytest.raises(NotAccepted, match="none fits it"):
        await ask(fleet, prompt(0, 9000))

    outgrown = await ask(fleet, prompt(20, 1000), 100)
    await until(lambda: outgrown.stream.moves)  # the reply's end can overtake the verdict on its move
    assert (outgrown.stream.moves, outgrown.address, outgrown.finish) == (1, small.address, "length")
    assert outgrown.ids == (await ask(await rig.fleet(small), prompt(20, 1000), 100)).ids
    assert len((await ask(await rig.fleet(short), prompt(20, 1000), 100)).ids) == 24


async def test_each_conversation_keeps_to_one_rank(rig):
    running = rig.start(odd={"ODD_RANKS": "4"})
    fleets = [await rig.fleet(running) for _ in range(2)]
    for seed in range(1, 9):
        await ask(fleets[0], prompt(seed, 513))
    for seed in range(1, 9):
        assert (await ask(fleets[1], prompt(0, after=prompt(seed, 513)))).cached == 512
    assert [running.log().count(f"on rank {rank},") for rank in range(4)] == [4] * 4


async def test_one_scheduler_of_one_rank_is_sent_no_digests(rig):
    running = rig.start(odd={})
    await ask(await rig.fleet(running), SYSTEM, conversation="c")
    assert "started on rank None, no hashes" in running.log()


async def test_a_frozen_scheduler_gets_no_requests_and_is_waited_for_once(rig):
    frozen, healthy = rig.several(2)
    fleet = await rig.fleet(frozen, healthy)
    frozen.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(0.1)
    for seed in range(20):
        assert (await ask(fleet, prompt(seed))).address == healthy.address
    # Twenty waits would have outlasted the silence limit.
    assert fleet.links[0].ready and fleet.links[0].lagging
