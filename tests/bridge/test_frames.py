"""Each end against a peer that is newer, older or broken."""

import asyncio
import random

import msgspec
import pytest
import zmq

from scheduler_bridge import protocol
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.protocol import (
    Abort,
    Accepted,
    Constraint,
    EngineInfo,
    Hello,
    Limits,
    Load,
    Logprobs,
    Output,
    Outputs,
    Ping,
    PrefixHashes,
    RankReport,
    Reasoning,
    Refused,
    Rpc,
    RpcResult,
    Sampling,
    Submit,
    Welcome,
)
from scheduler_bridge.wire import Wire
from tests.bridge.rig import Reply, ask, next_message, prompt, until

ODDITIES = [
    None,
    True,
    -1,
    0,
    1,
    2**32,
    2**64 - 1,
    1.5,
    float("nan"),
    "",
    "x" * 99,
    b"\xff",
    [],
    [[]],
    {},
    {1: 2},
]
DEEP = b"\x82\xa4type\xa4ping\xa1x" + b"\x91" * 100_000
WELCOME = Welcome("instance", 1, "", EngineInfo("scripted", 8192, 8191, 49152), Limits(8, 8, 8192))


def mutate(value, chance):
    """Replace one part of plain data, at any depth."""
    if isinstance(value, dict | list | tuple) and value and chance.random() < 0.9:
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = mutate(copy[key], chance)
        return copy
    return chance.choice(ODDITIES)


def damage(message, chance):
    frame = bytearray(protocol.encode(message))
    match chance.randrange(6):
        case 0:
            return bytes(frame[: chance.randrange(len(frame))])
        case 1:
            frame[chance.randrange(len(frame))] = chance.randrange(256)
            return bytes(frame)
    return protocol.encode(mutate(msgspec.to_builtins(message), chance))


class Scripted:
    """A scheduler that the test writes. By default it knows no call, and answers a submit with id 7."""

    def __init__(self, rig):
        self.address = f"ipc://{rig.folder}/scripted{len(rig.tasks)}-{id(self)}"
        socket = rig.socket(zmq.ROUTER)
        socket.bind(self.address)
        self.wire, self.peer, self.aborted = Wire(socket, self._receive), None, []
        rig.callback(self.wire.close)
        self.on_call = lambda call: [RpcResult(call.id, error="no such call")]
        self.on_submit = lambda submit: [Accepted(submit.id), Outputs([Output(submit.id, [7], "stop")])]

    def send(self, *messages):
        for message in messages:
            self.wire.send(self.peer, message if isinstance(message, bytes) else protocol.encode(message))

    def _receive(self, frames):
        self.peer = frames[0].bytes
        match message := protocol.decode_at_scheduler(frames[1].bytes):
            case Hello():
                self.send(WELCOME)
            case Ping():
                self.send(Load())
            case Rpc():
                self.send(*self.on_call(message))
            case Submit():
                self.send(*self.on_submit(message))
            case Abort():
                self.aborted.append(message.id)


async def test_damaged_frames_harm_neither_a_scheduler_nor_its_other_gateways(rig):
    running = rig.start("--sim-token-ms", 1)
    fleet, socket, chance = await rig.fleet(running), rig.bare_gateway(running), random.Random(0)
    bystander = await Reply(fleet, prompt(0), 8000, owner="bystander").begun()
    sampling = Sampling(3, 1, 0.5, 0.5, 4, 0.1, 1, 1, 1.1, 7, {5: 1}, (6,), True, 2, (8,))
    prefix_hashes = PrefixHashes([1, 2], 3)
    for number in range(4000):
        submit = Submit(
            id=f"{number:032}",
            sampling=sampling,
            constraint=chance.choice([None, Constraint("json_schema", "{}")]),
            reasoning=Reasoning(5, 5),
            label=str(number),
            rank=0,
            resumed=1,
            priority=1,
            cache_salt="salt",
            prefix_hashes=prefix_hashes,
        )
        others = [
            Hello((1,), "vocabulary"),
            Abort(bystander.stream.placement.id),
            Rpc("c", "survey", {"trail": prefix_hashes}),
            Rpc("c", "abort", {"owner": "", "label": "l"}),
        ]
        ids = chance.choice([[prompt(number, 100)]] * 8 + [[], [b""], [b"odd"], [b"\xff" * 4], [b"", b""]])
        socket.send_multipart([damage(chance.choice([submit] * 4 + others), chance), *ids])
        if not number % 100:
            socket.send(DEEP)
            socket.send(protocol.encode(Rpc("round", "unknown")))
            while next_message(socket, RpcResult).id != "round":
                pass
            await asyncio.sleep(0)
    undisturbed = await ask(fleet, prompt(0), 20)
    assert bystander.ids[:20] == undisturbed.ids and bystander.finish in (None, "length")
    assert "Traceback" not in running.log() and running.log().count("cannot read") < 20


async def test_a_scheduler_ignores_what_is_new_and_refuses_what_it_cannot_read(rig):
    socket = rig.bare_gateway(rig.start())
    submit = {"type": "submit", "id": "0" * 32, "sampling": {"max_tokens": 1, "new": 1}, "new": [1]}
    socket.send(protocol.encode({"type": "novelty"}))
    socket.send_multipart([protocol.encode(submit), prompt(0)])
    assert next_message(socket, Outputs | Refused).outputs[0].finish == "length"
    unreadable = submit | {"id": "1" * 32, "constraint": {"kind": "new", "spec": ""}}
    socket.send_multipart([protocol.encode(unreadable), prompt(0)])
    assert "$.constraint.kind" in next_message(socket, Outputs | Refused).message


async def test_damaged_frames_harm_neither_a_gateway_nor_its_streams(rig):
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: faults.append(context))
    scripted, chance = Scripted(rig), random.Random(0)
    scripted.on_submit = lambda submit: [Accepted(submit.id), Outputs([Output(submit.id, [1])])]
    fleet = await rig.fleet(scripted)
    reply = await Reply(fleet, prompt(0)).begun()
    messages = [
        Outputs([Output("other", [1, 2], "stop", 3, [Logprobs(-1, [(1, -1)])])]),
        Accepted("other"),
        Refused("other", "full", "text"),
        RpcResult("other", [1]),
        Load(1, {"owner": (1, 1)}),
        WELCOME,
    ]
    for _ in range(40):
        scripted.send(DEEP, *(damage(chance.choice(messages), chance) for _ in range(100)))
        await asyncio.sleep(0.005)
    scripted.send({"type": "novelty"}, WELCOME)
    scripted.send(
        {"type": "outputs", "outputs": [{"id": reply.stream.placement.id, "finish": "stop", "new": 1}]}
    )
    assert ((await reply.ended()).ids, reply.finish, faults) == ([1], "stop", [])


async def test_an_unreadable_output_or_verdict_ends_only_its_own_request(rig):
    scripted = Scripted(rig)
    scripted.on_submit = lambda submit: [Accepted(submit.id)]
    fleet = await rig.fleet(scripted)
    bad, good = [await Reply(fleet, prompt(0)).opened() for _ in range(2)]
    scripted.send(
        Outputs([Output(bad.stream.placement.id, [-1]), Output(good.stream.placement.id, [7], "stop")])
    )
    assert ((await bad.ended()).finish, (await good.ended()).ids) == ("error", [7])
    await until(lambda: scripted.aborted == [bad.stream.placement.id])

    scripted.on_submit = lambda submit: [Refused(submit.id, "a new reason", "")]
    with pytest.raises(NotAccepted, match="cannot read"):
        await ask(fleet, prompt(0))


async def test_schedulers_that_know_no_cache_query_or_garble_it_still_get_requests(rig):
    pair, chance = [Scripted(rig), Scripted(rig)], random.Random(0)
    fleet = await rig.fleet(*pair)
    replies = await asyncio.gather(*(ask(fleet, prompt(seed)) for seed in range(8)))
    assert {reply.address for reply in replies} == {each.address for each in pair}

    report = msgspec.to_builtins([RankReport(64, 1, [(70, 1)], True, 1, 1, 1)])
    pair[0].on_call = lambda call: [RpcResult(call.id, mutate(report, chance))]
    for _ in range(40):
        replies = await asyncio.gather(*(ask(fleet, prompt(seed, 100)) for seed in range(8)))
        assert [reply.ids for reply in replies] == [[7]] * 8
