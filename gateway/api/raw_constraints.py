"""Constraints on the replies to raw prompts, which no template describes."""

import json

import msgspec

from gateway.admission.decoding import decode
from gateway.admission.nesting import nests_deeper
from gateway.admission.values import check_quoted_json
from gateway.errors import InvalidRequest
from gateway.prompt.constraint import MAX_SCHEMA_NESTING
from scheduler_bridge.protocol import Constraint

_decode_object = msgspec.json.Decoder(dict[str, object]).decode


def schema_constraint(schema: dict[str, object] | str, field: str) -> Constraint:
    return Constraint("json_schema", _spec(schema, field))


def tag_constraint(tag: dict[str, object] | str, field: str) -> Constraint:
    return Constraint("structural_tag", _spec(tag, field))


def _spec(value: dict[str, object] | str, field: str) -> str:
    if isinstance(value, str):
        check_quoted_json(value)
        value = decode(_decode_object, value.encode(), field)
    if nests_deeper(value, MAX_SCHEMA_NESTING):
        raise InvalidRequest(f"{field}: nested more than {MAX_SCHEMA_NESTING} levels deep")
    return json.dumps(value)
