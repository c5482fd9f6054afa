"""Headers are written by msgspec, and are plain msgpack that the `msgpack` package reads and writes too."""

from typing import get_args

import msgpack
import msgspec
import pytest
from msgspec import inspect

from scheduler_bridge import protocol

MESSAGES = [
    pytest.param(kind, decode, id=f"{kind.__name__} to the {receiver}")
    for receiver, union, decode in [
        ("scheduler", protocol.ToScheduler, protocol.decode_at_scheduler),
        ("gateway", protocol.ToGateway, protocol.decode_at_gateway),
    ]
    for kind in get_args(union)
]


def example(kind):
    """A value of this type with every part filled in, because a field at its default is not sent."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case inspect.UnionType():
            return example(next(each for each in kind.types if not isinstance(each, inspect.NoneType)))
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case inspect.TupleType():
            return tuple(map(example, kind.item_types))
        case inspect.ListType():
            return [example(kind.item_type)]
        case inspect.VarTupleType():
            return (example(kind.item_type),)
        case inspect.FrozenSetType():
            return frozenset([example(kind.item_type)])
        case inspect.IntType():
            return kind.le or (kind.lt or 2**63) - 1
        case inspect.FloatType():
            return 0.1
        case inspect.BoolType():
            return True
        case inspect.BytesType():
            return b"\xff" * (kind.min_length or 1)
        case inspect.StrType() | inspect.AnyType():
            return "｜text｜"
    raise NotImplementedError(f"add an example of {kind}")


@pytest.mark.parametrize(("kind", "decode"), MESSAGES)
def test_msgpack_reads_and_writes_every_header(kind, decode):
    message = example(inspect.type_info(kind))
    read = msgpack.unpackb(protocol.encode(message), strict_map_key=False)
    assert read["type"] == {"Rpc": "call", "RpcResult": "result"}.get(kind.__name__, kind.__name__.lower())
    assert read.keys() == {"type", *(field.encode_name for field in msgspec.structs.fields(kind))}
    assert decode(msgpack.packb(read)) == message


def test_logit_bias_has_integer_keys_which_msgpack_reads_only_when_asked():
    header = protocol.encode(protocol.Submit(id="a", sampling=protocol.Sampling(1, logit_bias={7: -1.5})))
    assert msgpack.unpackb(header, strict_map_key=False)["sampling"]["logit_bias"] == {7: -1.5}
    with pytest.raises(ValueError, match="strict_map_key"):
        msgpack.unpackb(header)


# Version 1 as it was released. Later releases may add to it, and may never rename or remove anything.
VERSION_1_TO_SCHEDULER = {
    "hello": "versions vocabulary",
    "submit": """id owner label group priority cache_salt rank resumed lineage omitted
        sampling.max_tokens sampling.min_tokens sampling.temperature sampling.top_p sampling.top_k
        sampling.min_p sampling.frequency_penalty sampling.presence_penalty sampling.repetition_penalty
        sampling.seed sampling.logit_bias sampling.stop_ids sampling.ignore_eos sampling.top_logprobs
        sampling.logprob_ids constraint.kind constraint.spec reasoning.end_id reasoning.budget
        trail.rungs trail.conversation""",
    "abort": "id",
    "call": "id method arguments",
    "ping": "",
    "goodbye": "",
}
VERSION_1_TO_GATEWAY = {
    "welcome": """instance version vocabulary info.engine info.context_length info.max_prompt_tokens
        info.vocab_size info.ranks info.graph_max_context info.capabilities info.details
        limits.max_running_requests limits.max_queued_requests limits.max_queued_tokens""",
    "rejected": "reason message",
    "accepted": "id",
    "refused": "id reason message",
    "outputs": """outputs.id outputs.ids outputs.finish outputs.cached_tokens outputs.error
        outputs.logprobs.chosen outputs.logprobs.top outputs.logprobs.requested""",
    "load": """running_requests queued backlog_tokens stats.cache_used_tokens stats.cache_capacity_tokens
        stats.preemptions stats.graph_prefill_steps stats.eager_prefill_steps""",
    "draining": "",
    "goodbye": "",
    "result": "id value error",
}


def written(kind):
    return msgpack.unpackb(protocol.encode(example(inspect.type_info(kind))), strict_map_key=False)


def key_paths(value, prefix=""):
    """Every key in a decoded header, with nested ones as `outer.inner`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        nested = (key_paths(item, f"{prefix}{key}.") for key, item in value.items())
        return {f"{prefix}{key}" for key in value}.union(*nested)
    return set()


@pytest.mark.parametrize(
    ("union", "released"),
    [(protocol.ToScheduler, VERSION_1_TO_SCHEDULER), (protocol.ToGateway, VERSION_1_TO_GATEWAY)],
    ids=["to the scheduler", "to the gateway"],
)
def test_every_tag_and_key_of_version_1_is_still_written(union, released):
    today = {header["type"]: key_paths(header) for header in map(written, get_args(union))}
    assert released.keys() <= today.keys()
    for tag, keys in released.items():
        assert set(keys.split()) <= today[tag], tag


def test_a_cache_query_and_its_answer_keep_the_names_of_version_1():
    assert (protocol.CACHE_QUERY, protocol.CACHE_QUERY_ARGUMENT) == ("survey", "trail")
    keys = {"matched_tokens", "forks", "ends", "named", "conversations", "requests", "backlog_tokens"}
    assert keys <= written(protocol.RankReport).keys()
