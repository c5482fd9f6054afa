"""Ids that a client sent. One id outside the vocabulary can kill an engine."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from gateway.admission.decoding import JsonBytes
from gateway.admission.digits import read_integers
from gateway.admission.outline import Outliner
from gateway.admission.values import PART_LIMIT, SLICE_BYTES, TOKEN_IDS_LIMIT, count_values
from gateway.errors import InvalidRequest, excerpt
from scheduler_bridge.protocol import ID_DTYPE, Ids

S = TypeVar("S", bound=Struct)

MIN_VECTORISED_BYTES = 32 * 1024  # `np.fromstring` reads a shorter list as fast
_ABSENT = Raw()
_BEGINS_WITH_ID = re.compile(rb"\[[\s\[]{0,1024}[\d-]")
_NOT_AN_ID = re.compile(rb"[^\d\s,\[\]]|\d{10}")


def check_token_ids(ids: Sequence[int] | Ids, vocab_size: int, field: str) -> Ids:
    """The valid case is one vectorised pass; only a refusal looks for the culprit."""
    try:
        array = np.asarray(ids, ID_DTYPE)
    except OverflowError:
        at = next(at for at, each in enumerate(ids) if not 0 <= each < vocab_size)
    else:
        if array.max(initial=0) < vocab_size:
            return array
        at = int(np.argmax(array >= vocab_size))
    raise InvalidRequest(f"{field}[{at}] is {excerpt(int(ids[at]))}; ids run from 0 to {vocab_size - 1}")


def decoder_with_arrays(kind: type[S], field: str) -> Callable[[JsonBytes], S]:
    """A decoder of `kind` that gives a list of ids in `field` as an array, and a batch as a list of arrays.

    By way of Python's integers, ids take five times as long. A small body with anything else in that field,
    or with an error anywhere, goes to the ordinary decoder, so that its errors are worded in one place.
    """
    outliner = Outliner(kind, {})
    with_raw_field = msgspec.defstruct(kind.__name__, [(field, Raw, _ABSENT)], bases=(kind,), kw_only=True)
    keeping_bytes = msgspec.json.Decoder(with_raw_field).decode

    def decode(body: JsonBytes) -> S:
        if len(body) > PART_LIMIT.harmless_bytes:
            return decode_large(body)
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            request = keeping_bytes(body)
            assert isinstance(request, kind)
            setattr(request, field, _arrays(getattr(request, field)))
            return request
        return outliner.ordinary(body)

    def decode_large(body: JsonBytes) -> S:
        options, bulk = outliner.outline(body), {}
        json = options.get(field, _ABSENT)
        try:
            bulk[field] = _arrays(json)
            del options[field]
        except ValueError:
            if len(json) > PART_LIMIT.harmless_bytes and _BEGINS_WITH_ID.match(json):
                _refuse_list(bytes(json), field)
        return outliner.complete(options, bulk)

    return decode


def _arrays(json: Raw) -> Ids | list[Ids]:
    if bytes(memoryview(json)[:1]) != b"[" or (text := bytes(json)).find(b'"') > 0:
        raise ValueError("not a list of ids")
    if text.find(b"[", 1) < 0:
        return _array(text)
    if len(text) > TOKEN_IDS_LIMIT.containers:
        count_values(text, TOKEN_IDS_LIMIT)
    *rows, rest = text[1:-1].split(b"]")
    if rest.strip():
        raise ValueError("not a list of lists")
    return [_array(row.lstrip(b", \t\r\n") + b"]") for row in rows]


def _array(json: bytes) -> Ids:
    """`json` is cut from valid JSON, so if it has nothing but digits and commas, it is a list of integers."""
    is_long = len(json) >= MIN_VECTORISED_BYTES and json.startswith(b"[")
    if is_long and (short_ids := read_integers(json)) is not None:
        return short_ids
    is_plain = json.startswith(b"[") and json.translate(None, b"0123456789, \t\r\n") == b"[]"
    if not (is_plain and (numbers := json[1:-1].strip())):
        raise ValueError("not a list of ids")
    ids = np.fromstring(numbers, np.int64, sep=",")  # a number past int64 becomes its largest value
    if ids.max() > np.iinfo(ID_DTYPE).max:
        raise ValueError("too large for an id")
    return ids.astype(ID_DTYPE)


def _refuse_list(json: bytes, field: str) -> NoReturn:
    """Name the first value that is no id, in a list that is too long to decode for that purpose."""
    for start in range(0, len(json), SLICE_BYTES):
        if found := _NOT_AN_ID.search(json, start, start + SLICE_BYTES + 10):
            opening = json.rfind(b"[", 0, found.start())
            row = f"[{json.count(b'[', 1, opening)}]" if opening else ""
            index = json.count(b",", opening, found.start())
            at = max(opening, json.rfind(b",", 0, found.start())) + 1
            value = re.split(rb"[,\]]", json[at : at + 40])[0].strip().decode(errors="replace")
            raise InvalidRequest(f"{field}{row}[{index}] is {value}, which is not a token id")
    raise InvalidRequest(f"{field}: send one list of ids, or a list of such lists, none of them empty")
