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
            return b"\xff"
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
