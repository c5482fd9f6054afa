import asyncio
import time

import pytest

from scheduler_bridge import protocol
from scheduler_bridge.capacity import why_full
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.protocol import Accepted, Constraint, Limits, Load, Sampling, Submit
from scheduler_bridge.server.queue import FairQueue, QueuedRequest
from tests.bridge.rig import Reply, ask, next_message, prompt, until


def entry(name, priority=0):
    """Its owner is the name's first letter."""
    return QueuedRequest(
        Submit(id=name, sampling=Sampling(1), owner=name[0], priority=priority), prompt(0, 5), b"", 5
    )


def released(queue):
    return [each.request.id for each in queue.release()]


def test_priority_goes_first_and_then_the_owner_with_the_fewest_running():
    queue = FairQueue(6)
    for each in (*map(entry, ["a1", "a2", "a3", "b1", "b2"]), entry("c1", -1), entry("a4", 5)):
        queue.add(each)
    assert released(queue) == ["a4", "b1", "a1", "b2", "a2", "a3"]
    assert queue.waiting() == {"c": (1, 5)}


def test_an_aborted_request_leaves_the_queue_and_a_finished_one_frees_its_slot():
    queue, entries = FairQueue(1), [entry(name) for name in ("a1", "a2", "a3")]
    for each in entries:
        queue.add(each)
    assert released(queue) == ["a1"]
    queue.remove(entries[1])
    assert (released(queue), queue.waiting()) == ([], {"a": (1, 5)})
    queue.remove(entries[0])
    assert (released(queue), queue.waiting()) == (["a3"], {})


def test_one_owners_swarm_does_not_lock_another_out():
    limits, load = Limits(1, 4, 1000), Load(1, {"swarm": (4, 40)})
    assert "--max-queued-requests is 4" in why_full(limits, load, "swarm", 10)
    assert why_full(limits, load, "other", 10) is None
    assert "--max-queued-tokens is 1000" in why_full(limits, load, "other", 990)
    assert why_full(limits, Load(), "other", 10**6) is None


async def test_owners_take_turns_across_gateways(rig):
    running = rig.start("--max-running-requests", 2, "--sim-token-ms", 5)
    first, second = await rig.fleet(running), await rig.fleet(running)
    swarm = [await Reply(first, prompt(seed), 5000, owner="swarm").opened() for seed in range(5)]
    late = await Reply(second, prompt(9), 5000, owner="late").opened()
    urgent = await Reply(first, prompt(9), 5000, owner="swarm", priority=1).opened()
    for leaving, entering in ((swarm[0], urgent), (swarm[1], late), (urgent, swarm[2])):
        assert not entering.outputs
        leaving.stream.close()
        await until(lambda entering=entering: entering.outputs)
    assert not swarm[3].outputs


async def test_verdicts_and_aborts_by_label_do_not_wait_for_a_step(rig):
    fleet = await rig.fleet(rig.start("--sim-token-ms", 600_000))
    async with asyncio.timeout(20):
        replies = [await Reply(fleet, prompt(0), owner="a", label=name).opened() for name in ("r1", "r10")]
        with pytest.raises(NotAccepted, match="prompt id"):
            await ask(fleet, prompt(0, after=[10**6]))
        assert await fleet.call("abort", owner="b", label="r1") == [0]
        assert await fleet.call("abort", owner="a", label="r1") == [1]
    assert [reply.finish for reply in replies] == ["abort", None]


@pytest.mark.parametrize("fate", ["dead", "silent"])
async def test_a_dead_or_silent_gateway_frees_its_slots(rig, fate):
    running = rig.start("--max-running-requests", 1, "--sim-token-ms", 50)
    fleet, socket = await rig.fleet(running), rig.bare_gateway(running)
    for number in range(3):
        request = Submit(id=f"{number:032}", sampling=Sampling(8000))
        socket.send_multipart([protocol.encode(request), prompt(0)])
        next_message(socket, Accepted)
    waiting = await Reply(fleet, prompt(1)).opened()
    since = time.monotonic()
    if fate == "dead":
        socket.close()
    await waiting.ended()
    assert time.monotonic() - since < 10
    if fate == "silent":
        running.wait_for_log("fell silent", 30)  # the log is written by another thread
    assert ("fell silent" in running.log()) == (fate == "silent")


def test_a_waiting_schema_counts_as_tokens_once_however_many_requests_share_it():
    queue, schema = FairQueue(0), Constraint("json_schema", "x" * 4000)
    entries = [
        QueuedRequest(Submit(id=str(n), sampling=Sampling(1), constraint=schema), prompt(0)[:5], b"", 5)
        for n in range(2)
    ]
    for each in entries:
        queue.add(each)
    assert queue.waiting() == {"": (2, 1010)}
    queue.remove(entries[0])
    assert queue.waiting() == {"": (1, 1005)}
