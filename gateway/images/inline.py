"""An image's file, from the JSON in which one of the APIs carries it."""

import binascii
from typing import Any

import msgspec
from msgspec import Raw

from scheduler_bridge.images.files import Unreadable

CHUNK_CHARS = 2**20  # base64 is decoded under the GIL, for about 2 ms of this
MAX_PREFIX_CHARS = 256  # of a data URL, up to its comma


class NotInline(Exception):
    """The image is named by a URL or a file id."""


class _Source(msgspec.Struct):
    """Chat Completions' `image_url`, or Anthropic's `source`."""

    url: str | None = None
    data: str | None = None
    detail: Any = None


_decode_source = msgspec.json.Decoder(str | _Source | None).decode


def read_inline(json: Raw) -> tuple[bytes, bool]:
    """The file, and whether low detail is asked for beside it. The stated media type is ignored."""
    try:
        source = _decode_source(json)
    except (ValueError, RecursionError):
        raise Unreadable from None
    text, detail = (
        (source.url or source.data, source.detail) if isinstance(source, _Source) else (source, None)
    )
    if text is None:
        raise NotInline
    start, prefix = 0, text[:MAX_PREFIX_CHARS]
    if prefix.lstrip().lower().startswith("data:"):
        start = prefix.find(",") + 1
    elif ":" in prefix:
        raise NotInline
    try:
        return _from_base64(text, start), detail == "low"
    except ValueError:
        raise Unreadable from None


def _from_base64(text: str, start: int) -> bytes:
    """It may be wrapped in lines, and may lack its padding."""
    chunks, left = [], b""
    for at in range(start, len(text), CHUNK_CHARS):
        chars = left + text[at : at + CHUNK_CHARS].encode("ascii").translate(None, b" \t\r\n=")
        whole = len(chars) - len(chars) % 4
        chunks.append(binascii.a2b_base64(chars[:whole], strict_mode=True))
        left = chars[whole:]
    chunks.append(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    return b"".join(chunks)
