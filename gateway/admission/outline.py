"""Decoding a large body in two steps, so that its options are counted before they are built.

The first step only finds where each field lies. The bulk of the body, its messages or ids, has limits of its
own and is set aside. What is left is counted, and then given to the ordinary decoder.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct

from gateway.admission.decoding import JsonBytes
from gateway.admission.values import PART_LIMIT, check_part

S = TypeVar("S", bound=Struct)

_EMPTY_LIST = Raw(b"[]")


class Outliner(Generic[S]):
    """Decodes bodies of one kind of request. The fields named in `bulk` must accept an empty list."""

    def __init__(self, kind: type[S], bulk: Mapping[str, Any]) -> None:
        """`bulk` has the type as which the first step reads each of those fields."""
        self.ordinary: Callable[[JsonBytes], S] = msgspec.json.Decoder(kind).decode
        self._bulk = tuple(bulk)
        fields = [
            (each.name, bulk.get(each.name, Raw), msgspec.field(default=UNSET, name=each.encode_name))
            for each in msgspec.structs.fields(kind)
        ]
        self._decode_outline = msgspec.json.Decoder(msgspec.defstruct(kind.__name__, fields)).decode

    def decode(self, body: JsonBytes) -> S:
        if len(body) <= PART_LIMIT.harmless_bytes:
            return self.ordinary(body)
        fields = self.outline(body)
        return self.complete(fields, {name: fields.pop(name) for name in self._bulk if name in fields})

    def outline(self, body: JsonBytes) -> dict[str, Any]:
        """The known fields that the body has."""
        fields = msgspec.structs.asdict(self._decode_outline(body))
        return {name: value for name, value in fields.items() if value is not UNSET}

    def complete(self, options: dict[str, Raw], bulk: dict[str, Any]) -> S:
        """The request that has these options, which are still JSON, and this bulk, which is decoded."""
        # A string is one value however long it is, and may be a whole prompt.
        nested = {name: json for name, json in options.items() if memoryview(json)[0] != ord('"')}
        if sum(map(len, nested.values())) > PART_LIMIT.harmless_bytes:
            largest = max(nested, key=lambda name: len(nested[name]))
            check_part(b" ".join(nested.values()), f"{largest}, with the other options", PART_LIMIT)
        request = self.ordinary(msgspec.json.encode(options | dict.fromkeys(bulk, _EMPTY_LIST)))
        for name, value in bulk.items():
            setattr(request, name, value)
        return request
