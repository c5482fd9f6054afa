"""Ids that a client sent. One id outside the vocabulary can kill an engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from gateway.errors import InvalidRequest, excerpt
from scheduler_bridge.protocol import ID_DTYPE, Ids

S = TypeVar("S", bound=Struct)

_split_rows = msgspec.json.Decoder(list[Raw]).decode
_ABSENT = Raw()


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


def decoder_with_arrays(kind: type[S], field: str) -> Callable[[bytes | bytearray | memoryview | Raw], S]:
    """A decoder of `kind` that gives a list of ids in `field` as an array, and a batch as a list of arrays.

    By way of Python's integers, ids take five times as long. A body with anything else in that field, or
    with an error anywhere, goes to the ordinary decoder, so that every error is worded in one place.
    """
    ordinary = msgspec.json.Decoder(kind).decode
    with_raw_field = msgspec.defstruct(kind.__name__, [(field, Raw, _ABSENT)], bases=(kind,), kw_only=True)
    keeping_bytes = msgspec.json.Decoder(with_raw_field).decode

    def decode(body: bytes | bytearray | memoryview | Raw) -> S:
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            request = keeping_bytes(body)
            assert isinstance(request, kind)
            setattr(request, field, _arrays(getattr(request, field)))
            return request
        return ordinary(body)

    return decode


def _arrays(json: Raw) -> Ids | list[Ids]:
    if bytes(memoryview(json)[:1]) != b"[":
        raise ValueError("not a list")
    text = bytes(json)
    return [_array(bytes(row)) for row in _split_rows(text)] if text.find(b"[", 1) > 0 else _array(text)


def _array(json: bytes) -> Ids:
    """`json` is known to be valid, so if it has nothing but digits and commas, it is a list of integers."""
    if json.translate(None, b"0123456789, \t\r\n") != b"[]" or not (numbers := json[1:-1].strip()):
        raise ValueError("not a list of ids")
    ids = np.fromstring(numbers, np.int64, sep=",")  # a number past int64 becomes its largest value
    if ids.max() > np.iinfo(ID_DTYPE).max:
        raise ValueError("too large for an id")
    return ids.astype(ID_DTYPE)
