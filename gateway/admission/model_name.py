"""Finding the `model` of a JSON body without reading its messages.

Clients put the key before the messages or after them, so it is nearly always close to one end. The word may
also be a key of a tool's schema or of a call's arguments. It is the body's own only if the bytes between it
and the nearer end are balanced, and parsing just those bytes tells.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from gateway.admission.decoding import decode_body
from gateway.errors import InvalidRequest
from gateway.threads import by_size

# From each end. The first finds what agents send; the second reaches past a system text and tools.
REACHES_BYTES = (1024, 256 * 1024)
MAX_GUESSES = 4  # for each end and reach
_KEY = b'"model"'
_VALUE = re.compile(rb'\s{0,64}:\s{0,64}"[^"\\]{0,256}+(?:\\.[^"\\]{0,256}+){0,256}+"')


class _Named(msgspec.Struct):
    model: str | None = None


_decode = msgspec.json.Decoder(_Named).decode


async def model_name(body: bytes) -> str | None:
    """None if the body names no model or is malformed. The parser of its API says what is wrong with it."""
    if len(body) <= 2 * REACHES_BYTES[0]:
        return _read(body)
    for reach in REACHES_BYTES:
        for excerpts in (_beginnings(body, reach), _endings(body, reach)):
            for excerpt in islice(excerpts, MAX_GUESSES):
                if (name := _read(excerpt)) is not None:
                    return name
    return await by_size(len(body), lambda: _read(body) if _may_have_key(body) else None)


def _beginnings(body: bytes, reach: int) -> Iterator[bytes]:
    """The body up to each value of the key, closed as an object."""
    at = 0
    while (at := body.find(_KEY, at, reach)) >= 0:
        at += len(_KEY)
        value = _VALUE.match(body, at)
        yield body[: value.end()] + b"}" if value else b""


def _endings(body: bytes, reach: int) -> Iterator[bytes]:
    """The body from each key on, opened as an object."""
    at = len(body)
    while (at := body.rfind(_KEY, max(1, len(body) - reach), at)) >= 0:
        is_quoted = body[at - 1] == ord("\\")
        yield b"" if is_quoted else b"{" + body[at:]


def _may_have_key(body: bytes) -> bool:
    return _KEY in body or b"\\u006" in body  # the JSON escape of any letter of "model" begins so


def _read(json: bytes) -> str | None:
    with suppress(InvalidRequest):
        return decode_body(_decode, json)[0].model
    return None
