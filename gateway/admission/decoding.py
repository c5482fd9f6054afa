"""JSON to typed values, with errors that name the field."""

import codecs
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from gateway.errors import InvalidRequest

T = TypeVar("T")
JsonBytes = bytes | bytearray | memoryview | msgspec.Raw

MENDED_BYTES = 64 * 1024  # at a time: the regex holds the GIL, and keeps an object for each match
ESCAPE_BYTES = len(rb"\ud800")

_HIGH_SURROGATE = re.compile(rb"\\ud[89ab][\da-f]{2}", re.IGNORECASE)
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][\da-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][\da-f]{2}\\ud)[c-f][\da-f]{2})", re.IGNORECASE
)


def decode(decoder: Callable[[JsonBytes], T], data: JsonBytes, where: str = "") -> T:
    """Run a msgspec decoder's `decode` on a body, or on the part of one that `where` names."""
    try:
        return decoder(data)
    except msgspec.ValidationError as error:
        problem, at, path = str(error).rpartition(" - at `")
        if not at:
            problem, path = path, ""
        field = (where + path.rpartition("$")[2].rstrip("`")).lstrip(".") or "request body"
        raise InvalidRequest(f"{field[:100]}: {problem[:200]}") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{where or 'request body'}: {error}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{where or 'request body'}: not valid UTF-8") from None
    except RecursionError:
        raise InvalidRequest(f"{where or 'request body'}: JSON is nested too deeply") from None


def decode_body(decoder: Callable[[JsonBytes], T], body: bytes) -> tuple[T, bytes]:
    """Decode a whole body, and return it too: it may have been mended, with every offset kept."""
    if body.startswith(codecs.BOM_UTF8):
        body = b"   " + body[3:]
    try:
        return decode(decoder, body), body
    except InvalidRequest:
        if (mended := mend_surrogates(body)) == body:
            raise
    return decode(decoder, mended), mended


def mend_surrogates(json: bytes) -> bytes:
    """Half an emoji, cut by some tool long ago, must not fail every later turn."""
    if b"\0" in json:
        return json
    mended, held = [], b""
    for start in range(0, len(json), MENDED_BYTES):
        # Escaped backslashes are replaced with NULs for the moment; valid JSON never holds a NUL.
        piece = (held + json[start : start + MENDED_BYTES]).replace(b"\\\\", b"\0\0")
        end = _last_safe_cut(piece) if start + MENDED_BYTES < len(json) else len(piece)
        mended.append(_LONE_SURROGATE.sub(rb"\\ufffd", piece[:end]).replace(b"\0\0", b"\\\\"))
        held = piece[end:].replace(b"\0\0", b"\\\\")
    return b"".join(mended)


def _last_safe_cut(piece: bytes) -> int:
    """Neither inside an escape nor between the halves of a pair."""
    cut = piece.rfind(b"\\", -ESCAPE_BYTES)
    if cut < 0:
        return len(piece)
    high = _HIGH_SURROGATE.match(piece, max(0, cut - ESCAPE_BYTES), cut)
    return high.start() if high else cut
