"""Constraints on the replies to raw prompts, which no template describes."""

import msgspec

from gateway.admission.decoding import decode
from gateway.admission.nesting import nests_deeper
from gateway.admission.values import PART_LIMIT, check_part
from gateway.errors import InvalidRequest
from gateway.prompt.constraint import MAX_SCHEMA_NESTING
from scheduler_bridge.protocol import Constraint

_decode_object = msgspec.json.Decoder(dict[str, object]).decode


def schema_constraint(schema: dict[str, object] | str, field: str) -> Constraint:
    return Constraint("json_schema", _spec(schema, field), field)


def tag_constraint(tag: dict[str, object] | str, field: str) -> Constraint:
    return Constraint("structural_tag", _spec(tag, field), field)


def _spec(value: dict[str, object] | str, field: str) -> str:
    if isinstance(value, str):
        check_part(json := value.encode(), field, PART_LIMIT)
        value = decode(_decode_object, json, field)
    if nests_deeper(value, MAX_SCHEMA_NESTING):
        raise InvalidRequest(f"{field}: nested more than {MAX_SCHEMA_NESTING} levels deep")
    return msgspec.json.encode(value).decode()
