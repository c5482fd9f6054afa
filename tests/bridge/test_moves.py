import asyncio
import json
import signal
import time

import httpx
import openai
import pytest

from loadtest.servers import serve, wait_until
from loadtest.v4_folder import v4_folder
from scheduler_bridge import model_files
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.stream import remainder
from scheduler_bridge.protocol import Constraint, Reasoning, Sampling, Submit
from tests.bridge.odd_engine import HANGS, IDLES, KILLS
from tests.bridge.rig import SMOL, Reply, ask, prompt, until

SLOW = ("--sim-token-ms", 10)


def test_what_is_left_of_a_request_counts_what_was_generated():
    request = Submit(id="", sampling=Sampling(10, min_tokens=4), reasoning=Reasoning(7, budget=5))
    left = remainder(request, [1, 2, 3])
    assert (left.sampling, left.reasoning, left.resumed) == (Sampling(7, min_tokens=1), Reasoning(7, 2), 3)
    assert remainder(request, [1, 7, 3]).reasoning is None


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_streams_resume_with_nothing_lost_or_repeated(rig, impatient, blow):
    victim, survivor = rig.several(2, *SLOW)
    fleet = await rig.fleet(victim, survivor)
    replies = await asyncio.gather(*(Reply(fleet, prompt(seed), 100).begun() for seed in range(20)))
    hit = [reply.address == victim.address for reply in replies]
    victim.process.send_signal(blow)
    for reply in replies:
        await reply.ended()
    undisturbed = await asyncio.gather(*(ask(fleet, prompt(seed), 100) for seed in range(20)))
    assert [reply.ids for reply in replies] == [reply.ids for reply in undisturbed]
    assert any(hit) and [reply.stream.moves for reply in replies] == hit

    if blow == signal.SIGSTOP:
        victim.process.send_signal(signal.SIGCONT)
        await until(lambda: len(fleet.ready) == 2 and not fleet.links[0].load.running_requests)


def test_a_tool_call_survives_the_death_of_its_scheduler(rig):
    text = " ".join(f"word{number}é" for number in range(40))
    call = (
        'Think.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n'
        f'<｜DSML｜parameter name="text" string="true">{text}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
    (script := rig.folder / "replies.jsonl").write_text(json.dumps({"text": call}))
    pair = rig.several(2, "--model", v4_folder(), "--sim-replies", script, *SLOW)
    flags = [flag for each in pair for flag in ("--scheduler", each.address)]
    server = rig.enter_context(serve("--model", v4_folder(), "--default-thinking", *flags))
    wait_until(lambda: server.metric("forebay_scheduler_up") == 2)
    client = rig.enter_context(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0))

    def run(victim=None):
        stream = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Write."}],
            tools=[{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}],
            stream=True,
        )
        arguments, call_ids = "", []
        for chunk in stream:
            for delta in chunk.choices[0].delta.tool_calls or ():
                arguments += delta.function.arguments or ""
                call_ids += [delta.id] if delta.id else []
            if victim and "word3" in arguments:
                victim.process.kill()
        record = server.record(stream.response.headers["x-request-id"])
        return (arguments, len(call_ids), chunk.choices[0].finish_reason, record["completion_tokens"]), record

    undisturbed, record = run()
    disturbed, record = run(victim=rig.by_address[record["scheduler"]])
    assert disturbed == undisturbed and json.loads(disturbed[0]) == {"text": text}
    assert record["moves"] == 1


async def test_a_real_models_reply_resumes_as_if_undisturbed(rig):
    pytest.importorskip("torch")
    folder = model_files.fetch(SMOL, weights=True).folder
    flags = ("--model", folder, "--engine", "builtin", "--cache-tokens", 1024, "--context-length", 512)
    fleet = await rig.fleet(*rig.several(2, *flags, env={"OMP_NUM_THREADS": "1"}))
    schema = Constraint(
        "json_schema", json.dumps({"type": "array", "items": {"type": "integer"}, "minItems": 30})
    )

    async def start(constraint):
        sampling = Sampling(20, temperature=0, frequency_penalty=0.5, ignore_eos=not constraint)
        return await Reply(fleet, prompt(0, 8), sampling=sampling, constraint=constraint).opened()

    undisturbed = [await reply.ended(120) for reply in [await start(None), await start(schema)]]
    disturbed = [await start(None), await start(schema)]
    await until(lambda: all(len(reply.ids) >= 5 for reply in disturbed), 120)
    rig.by_address[disturbed[0].address].process.kill()
    assert [(await reply.ended(120)).ids for reply in disturbed] == [reply.ids for reply in undisturbed]
    assert [reply.stream.moves for reply in disturbed] == [1, 1]


async def test_a_refused_request_goes_to_the_next_scheduler(rig):
    pair = rig.several(2, *SLOW, "--max-running-requests", 1, "--max-queued-requests", 0)
    fleet = await rig.fleet(*pair)
    # All three set out before any scheduler has said that it is full.
    ids = prompt(0, 4000)
    await ask(fleet, ids)
    results = await asyncio.gather(
        *(Reply(fleet, ids, 500).opened() for _ in range(3)), return_exceptions=True
    )
    assert {each.address for each in results if isinstance(each, Reply)} == {each.address for each in pair}
    assert [each.reason for each in results if isinstance(each, NotAccepted)] == ["full"]


async def test_a_move_waits_for_room(rig):
    pair = rig.several(2, *SLOW, "--max-running-requests", 1, "--max-queued-requests", 0)
    fleet = await rig.fleet(*pair)
    moved, staying = [await Reply(fleet, prompt(seed), 80).begun() for seed in range(2)]
    rig.by_address[moved.address].process.kill()
    assert len((await moved.ended()).ids) == 80
    assert (moved.address, staying.finish) == (staying.address, "length")


async def test_a_draining_scheduler_finishes_its_streams_while_new_ones_go_elsewhere(rig):
    fleet = await rig.fleet(*rig.several(2, *SLOW))
    reply = await Reply(fleet, prompt(0, 2000), 150).begun()
    leaving = rig.by_address[reply.address]
    leaving.process.terminate()
    await until(lambda: len(fleet.ready) == 1)
    assert (await ask(fleet, prompt(0, 2000))).address != leaving.address
    assert (len((await reply.ended()).ids), reply.stream.moves) == (150, 0)
    assert leaving.process.wait(20) == 0


async def test_a_busy_gateway_still_gets_the_last_tokens_of_a_scheduler_that_exits(rig):
    only = rig.start(*SLOW)
    reply = await Reply(await rig.fleet(only), prompt(0), 30).begun()
    only.process.terminate()
    time.sleep(1.2)  # the gateway's loop reads nothing while the reply ends
    assert (len((await reply.ended()).ids), reply.finish) == (30, "length")
    assert only.process.wait(20) == 0


async def test_a_long_reply_outlives_a_rolling_restart(rig):
    fleet = await rig.fleet(*rig.several(4, *SLOW, "--drain-timeout-s", 0.1))
    reply = await Reply(fleet, prompt(0), 300).begun()
    undisturbed = await Reply(fleet, prompt(0), 300).begun()
    for moves in range(1, 4):
        rig.by_address[reply.address].process.terminate()
        await until(lambda moves=moves: reply.stream.moves == moves)
    assert (await reply.ended()).ids == (await undisturbed.ended()).ids
    assert len(reply.ids) == 300


async def test_a_request_that_kills_engines_takes_down_two_at_most(rig):
    schedulers = rig.several(3, odd={})
    fleet = await rig.fleet(*schedulers)
    try:
        outcome = (await ask(fleet, prompt(0, after=[KILLS]))).finish
    except NotAccepted as error:  # both died before their verdict
        outcome = error.reason
    assert outcome in ("error", "unavailable")
    assert (await ask(fleet, prompt(1))).finish == "length"
    await until(lambda: sum(each.process.poll() is None for each in schedulers) == 1)


def gateway_of(schedulers):
    flags = [flag for each in schedulers for flag in ("--scheduler", each.address)]
    return serve("--model", SMOL, "--max-output-tokens", 4, *flags)


def test_many_replies_to_a_prompt_that_kills_engines_take_down_no_more(rig):
    schedulers = rig.several(4, odd={})
    with gateway_of(schedulers) as gateway:
        wait_until(lambda: gateway.metric("forebay_scheduler_up") == 4)
        url = f"{gateway.url}/v1/completions"
        assert httpx.post(url, json={"prompt": [KILLS, 200], "n": 8}, timeout=30).status_code == 503
        assert httpx.post(url, json={"prompt": [200], "n": 8}, timeout=30).status_code == 200
        wait_until(lambda: gateway.metric("forebay_scheduler_up") == 2)


def test_what_only_an_absent_scheduler_can_serve_is_a_retryable_error(rig):
    able = rig.start("--context-length", 4096)
    other = rig.start("--context-length", 256, odd={"ODD_LACKS": "constraints"})

    def statuses():
        bodies = [
            {"messages": [{"role": "user", "content": "hi"}], "response_format": {"type": "json_object"}},
            *({"messages": [{"role": "user", "content": "hi " * words}]} for words in (1, 600, 5000)),
        ]
        return [httpx.post(f"{gateway.url}/v1/chat/completions", json=body).status_code for body in bodies]

    with gateway_of([able, other]) as gateway:
        wait_until(lambda: gateway.metric("forebay_scheduler_up") == 2)
        assert statuses() == [200, 200, 200, 400]
        able.process.kill()
        wait_until(lambda: gateway.metric("forebay_scheduler_up") == 1)
        assert statuses() == [503, 200, 503, 400]


async def test_a_constraint_that_cannot_be_resumed_ends_with_an_error(rig):
    fleet = await rig.fleet(*rig.several(2, *SLOW, odd={"ODD_LACKS": "exact_resume"}))
    fields = {"constraint": Constraint("json_schema", "{}"), "conversation": "c"}
    answering = await Reply(fleet, prompt(0, 2000), 100, **fields).begun()
    thinking = await Reply(fleet, prompt(0, 2000), 100, reasoning=Reasoning(7), **fields).begun()
    rig.by_address[answering.address].process.kill()
    assert (await answering.ended()).finish == "error"
    assert ((await thinking.ended()).finish, thinking.stream.moves) == ("length", 1)


def test_with_no_other_scheduler_a_frozen_one_gives_a_retryable_error_within_ten_seconds(rig):
    only = rig.start(*SLOW)
    server = rig.enter_context(serve("--model", SMOL, "--scheduler", only.address))
    client = rig.enter_context(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0))
    stream = client.completions.create(model="any", prompt="Hi", max_tokens=5000, stream=True)
    next(stream)
    only.process.send_signal(signal.SIGSTOP)
    frozen_at = time.monotonic()
    with pytest.raises(openai.APIError, match="no heartbeat") as error:
        list(stream)
    assert error.value.type == "server_error" and time.monotonic() - frozen_at < 10
    with pytest.raises(openai.InternalServerError) as refusal:
        client.completions.create(model="any", prompt="Hi")
    assert refusal.value.status_code == 503 and "retry-after" in refusal.value.response.headers


async def test_what_an_engine_can_never_serve_is_invalid_and_goes_nowhere_else(rig):
    fleet = await rig.fleet(*rig.several(2, odd={}))
    with pytest.raises(NotAccepted, match="seed: 13") as refusal:
        await ask(fleet, prompt(0), sampling=Sampling(4, seed=13))
    assert refusal.value.reason == "invalid"


@pytest.mark.parametrize("fault", [HANGS, IDLES])
async def test_a_hung_engine_is_noticed_even_if_each_client_gives_up_first(rig, fault):
    running = rig.start("--stall-timeout-s", 1, odd={})
    fleet = await rig.fleet(running)
    for _ in range(20):
        reply = await Reply(fleet, prompt(0, after=[fault])).opened()
        await asyncio.sleep(0.4)
        reply.stream.close()
        await asyncio.sleep(0.1)
        if not fleet.ready:
            break
    assert running.process.wait(20) != 0
    assert "--stall-timeout-s" in running.log()


async def test_neither_a_long_prefill_nor_idleness_counts_as_a_hang(rig):
    flags = ("--stall-timeout-s", 0.7, "--sim-prefill-tokens-per-s", 4000, "--chunked-prefill-size", 200)
    fleet = await rig.fleet(rig.start(*flags))
    await asyncio.sleep(1)
    assert (await ask(fleet, prompt(0, 6000))).finish == "length"
