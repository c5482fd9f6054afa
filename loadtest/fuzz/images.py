"""An image's file is refused as unreadable or too large, or else the scheduler can prepare it.

The gateway counts an image's tokens from the size in its header, so decoding must not change that size.
A warning fails too: a client could fill the log with them.
"""

import base64
import struct
import warnings
import zlib
from collections.abc import Iterator
from functools import cache
from io import BytesIO

from msgspec import Raw
from PIL import ExifTags, Image

from gateway.images.inline import read_inline
from loadtest.fuzz.target import Target
from loadtest.v4_folder import v4_folder
from scheduler_bridge.images.files import MAX_SIDE, TooLarge, Unreadable, decode, read_header, shown_size
from scheduler_bridge.images.pictures import prepare
from scheduler_bridge.images.vision import Vision, read_vision
from scheduler_bridge.model_files import ModelFiles

MAX_DECODED_PIXELS = 2**18  # more are slow by right
MODES = {
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "JPEG": ("L", "RGB", "CMYK"),
    "GIF": ("L", "P"),
    "WEBP": ("RGB", "RGBA"),
}


@cache
def _vision() -> Vision:
    vision = read_vision(ModelFiles(v4_folder("v41-vision")))
    assert vision
    return vision


def check(data: bytes) -> None:
    file = _with_checksums(data)
    assert read_inline(Raw(b'"data:;base64,%b"' % base64.b64encode(file).rstrip(b"="))) == (file, False)
    with warnings.catch_warnings(action="error"):
        try:
            image = read_header(file)
            size = image.size
            assert 0 < min(size) <= max(size) <= MAX_SIDE
            if size[0] * size[1] > MAX_DECODED_PIXELS:
                return
            orientation = decode(image)
        except (Unreadable, TooLarge):
            return
        assert image.size == size
        picture, vision = prepare(file, _vision(), low_detail=False), _vision()
    assert picture.mode == "RGB"
    assert vision.tokens(picture.size) == vision.tokens(shown_size(size, orientation, low_detail=False))


def _with_checksums(data: bytes) -> bytes:
    """Without them, no change to a PNG's chunk would be read."""
    file, at = bytearray(data), 8
    while data.startswith(b"\x89PNG") and (end := at + 8 + int.from_bytes(data[at : at + 4])) < len(data) - 3:
        struct.pack_into(">I", file, end, zlib.crc32(data[at + 4 : end]))
        at = end + 4
    return bytes(file)


def seeds() -> Iterator[bytes]:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for format, modes in MODES.items():
        for mode in modes:
            first, second = Image.new(mode, (9, 5)), Image.new(mode, (9, 5), 1)
            variants: list[dict[str, object]] = [{}, {"exif": exif, "progressive": True, "lossless": True}]
            if mode in ("L", "P", "RGBA") and format != "JPEG":
                variants += [{"save_all": True, "append_images": [second]}]
                variants += [{"transparency": 0}] if mode != "RGBA" else []
            for options in variants:
                first.save(file := BytesIO(), format, **options)
                yield file.getvalue()


TARGET = Target(check, seeds, ("IHDR", "tRNS", "PLTE", "fcTL", "zTXt", "VP8X", "VP8L", "ANMF"))
