"""Lists of ids, read straight into arrays, hold what `json.loads` finds. An input is the list alone."""

import json

import msgspec

from gateway.admission import token_ids
from gateway.admission.decoding import decode
from gateway.admission.values import PART_LIMIT
from gateway.errors import RequestError
from loadtest.fuzz.target import Target, changed


class Request(msgspec.Struct, kw_only=True):
    ids: list[int | list[int]] | None = None


_decoder = token_ids.decoder_with_arrays(Request, "ids")


def check(data: bytes) -> None:
    if b'"' in data or b"-0" in data:  # one could add fields, and the other is no id in a large body
        return
    body = b'{"ids":%b}' % data
    try:
        expected = json.loads(body)["ids"]
    except (ValueError, RecursionError):
        expected = None
    for harmless_bytes in (PART_LIMIT.harmless_bytes, 0):  # as a small body, and as a large one
        try:
            with changed(token_ids, PART_LIMIT=PART_LIMIT._replace(harmless_bytes=harmless_bytes)):
                ids = decode(_decoder, body).ids
        except RequestError:
            rows = expected if isinstance(expected, list) and expected else [None]
            assert not (_is_row(expected) or all(map(_is_row, rows)))
        else:
            assert json.dumps(ids, default=lambda array: array.tolist()) == json.dumps(expected)


def _is_row(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is int and 0 <= x < 10**9 for x in value)


def seeds() -> list[bytes]:
    return [b"[0,1,129279]", b"[ [1, 2],\r\n\t[3] ]", b"[4294967295,4294967296]", b"[[],[-1],1e2,null]"]


TARGET = Target(check, seeds, ("[", "]", ",", " ", "[1]", "9" * 20, "-", ".0"), is_json=True)
