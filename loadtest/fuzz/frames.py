"""A bridge frame decodes, or fails in a way that both ends expect. Its envelope names the same request.

A message that decodes can be sent on, and the scheduler's check of a request gives a verdict.
"""

from collections.abc import Iterator

from loadtest.fuzz.target import Target
from scheduler_bridge import protocol as p
from scheduler_bridge.server.checks import why_invalid
from scheduler_bridge.unreadable import DECODE_ERRORS, envelope

ID = "0" * 32
INFO = p.EngineInfo("sim", 4096, 4095, 1000, capabilities=frozenset({"constraints"}), details={"a": [1]})


def check(data: bytes) -> None:
    frame = memoryview(data)
    about = envelope(frame)
    for output in about.outputs:
        envelope(output)
    for decode in (p.decode_at_scheduler, p.decode_at_gateway):
        try:
            message = decode(frame)
        except DECODE_ERRORS:
            continue
        assert p.encode(decode(encoded := p.encode(message))) == encoded or isinstance(message, p.Welcome)
        if about.type is not None:  # an unknown key may have the name of one of the envelope's
            assert about.id == getattr(message, "id", about.id)
        if isinstance(message, p.Submit):
            why_invalid(message, 100, INFO)


def seeds() -> Iterator[bytes]:
    sampling = p.Sampling(8, temperature=0.5, top_k=3, logit_bias={1: 2.0}, stop_ids=(4,), top_logprobs=2)
    logprobs = p.Logprobs(-0.5, [(1, -0.5)], [(2, -1.0)])
    messages = (
        p.Hello((1,), "vocabulary"),
        p.Submit(id=ID, sampling=sampling, constraint=p.Constraint("json_schema", "{}"), rank=0),
        p.Submit(id=ID, sampling=sampling, images=(p.PromptImage(bytes(32), 1, 2, file=b"GIF"),)),
        p.Submit(id=ID, sampling=sampling, reasoning=p.Reasoning(5, 6), prefix_hashes=p.PrefixHashes([7])),
        p.Abort(ID),
        p.Rpc(ID, "abort", {"owner": "key", "label": None}),
        p.Welcome("instance", 1, "vocabulary", INFO, p.Limits(1, 2, 3), {"layers": 4}),
        p.Refused(ID, "forgotten", "send it", [bytes(32)]),
        p.Outputs([p.Output(ID, [1, 70_000], "stop", 3, [logprobs, logprobs]), p.Output(ID, error="no")]),
        p.Load(1, {"key": (2, 3)}, p.EngineStats(4, 5)),
        p.RpcResult(ID, [p.RankReport(1, ends=[(2, 3)])]),
    )
    return map(p.encode, messages)


TARGET = Target(check, seeds)
