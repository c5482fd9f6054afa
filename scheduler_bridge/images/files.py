"""Opening an image file within limits. Pillow only ever sees the four formats that DeepSeek's API takes."""

import hashlib
import math
import struct
from contextlib import suppress
from io import BytesIO

from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, TiffTags, WebPImagePlugin

from scheduler_bridge.images.vision import Size, at_low_detail

MAX_SIDE = 8192
# Pillow holds four copies of a WebP's pixels, and makes one under the GIL. A WebP of this size costs as much
# as the largest PNG.
MAX_WEBP_PIXELS = 4096 * 4096
# Each scan of a progressive JPEG is a pass over the whole picture, and takes a few bytes. Cameras write ten.
MAX_JPEG_SCANS = 500
# Pillow walks a file's chunks, segments and padding in Python, with one to four reads for each.
MAX_HEADER_READS, MAX_READS = 2**13, 2**17
MAX_EXIF_SEGMENTS = 64  # Pillow joins a JPEG's in quadratic time. Cameras write one
_EXIF = b"Exif\0\0"

# What makes a picture upright, by its EXIF orientation. From 5 on, width and height change places.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """The file is not a whole PNG, JPEG, GIF or WebP."""


class TooLarge(Exception):
    """The header gives a side of more than `MAX_SIDE` pixels, or more than `MAX_WEBP_PIXELS` in a WebP."""


class _CountedFile(BytesIO):
    """Gives up on a file that is cut into far more pieces than any encoder makes."""

    reads_left = MAX_HEADER_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise Unreadable
        return super().read(size)


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        """Pillow asks as it opens the file, only to learn the resolution. See `_orientation`."""
        return Image.Exif()


def image_digest(file: bytes, *, low_detail: bool) -> bytes:
    """Names a picture in every cache. Clients choose the bytes, so it must resist collisions."""
    digest = hashlib.sha256(b"low" if low_detail else b"all")
    digest.update(file)
    return digest.digest()


def read_header(file: bytes) -> Image.Image:
    """An image that knows its size, and has no pixels yet. The format is told by content."""
    source = _CountedFile(file)
    try:
        image = _open(file, source)
    except Image.DecompressionBombError:
        raise TooLarge from None
    except (TooLarge, Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types
        raise Unreadable from error
    _check_size(image.size)
    source.reads_left = MAX_READS
    return image


def decode(image: Image.Image) -> int:
    """Load the first frame's pixels, and return its EXIF orientation, which a PNG may have at its end."""
    try:
        image.load()
    except MemoryError:  # says nothing about the file
        raise
    except Exception as error:
        raise Unreadable from error
    with suppress(struct.error, TypeError):  # broken metadata does not spoil a picture
        return _orientation(image.info.get("exif", b""))
    return 1


def _orientation(exif: bytes) -> int:
    """Pillow would copy every entry's data, and log a warning for each that is broken."""
    tiff = memoryview(exif)[len(_EXIF) if exif.startswith(_EXIF) else 0 :]
    order = "<" if bytes(tiff[:2]) == b"II" else ">"
    (at,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, at)
    entry = struct.Struct(f"{order}HH4x4s")  # a tag, a type, a count, and the value
    for index in range(count):
        tag, kind, value = entry.unpack_from(tiff, at + 2 + index * entry.size)
        if tag == ExifTags.Base.Orientation:
            (orientation,) = struct.unpack_from(order + ("I" if kind == TiffTags.LONG else "H"), value)
            return orientation if orientation in TURNS else 1
    return 1


def shown_size(size: Size, orientation: int, *, low_detail: bool) -> Size:
    """A picture's size once it is upright and has its detail."""
    upright = size[::-1] if orientation >= 5 else size
    return at_low_detail(upright) if low_detail else upright


def _open(file: bytes, source: BytesIO) -> Image.Image:
    """Pillow may allocate a canvas to open an animated format, so those sizes are read here first."""
    if file.startswith(b"\x89PNG\r\n\x1a\n"):
        if file[12:16] == b"IHDR":
            _check_size(struct.unpack_from(">II", file, 16))
        return PngImagePlugin.PngImageFile(source)
    if file.startswith((b"GIF87a", b"GIF89a")):
        _check_size(_gif_size(file))
        return GifImagePlugin.GifImageFile(source)
    if file.startswith(b"RIFF") and file[8:12] == b"WEBP":
        _check_size(size := _webp_size(file))
        if math.prod(size) > MAX_WEBP_PIXELS:
            raise TooLarge
        return WebPImagePlugin.WebPImageFile(source)
    if file.count(_EXIF) > MAX_EXIF_SEGMENTS:
        raise Unreadable
    image = _Jpeg(source)
    if image.info.get("progressive") and file.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise Unreadable
    return image


def _gif_size(file: bytes) -> Size:
    """The screen's, or more if the first frame reaches past it."""
    screen_width, screen_height, flags = struct.unpack_from("<HHB", file, 6)
    rest = _CountedFile(file)
    rest.seek(13 + (6 << (flags & 7) if flags & 0x80 else 0))  # past the palette
    while (opener := rest.read(1)[0]) != ord(","):  # which opens a frame
        if opener == ord("!"):  # an extension: its label, and blocks that begin with their length
            rest.read(1)
            while length := rest.read(1)[0]:
                rest.read(length)
    left, top, width, height = struct.unpack("<4H", rest.read(8))
    return max(screen_width, left + width), max(screen_height, top + height)


def _webp_size(file: bytes) -> Size:
    match file[12:16]:
        case b"VP8X":  # extended: two 24-bit numbers, each one less than the side
            return int.from_bytes(file[24:27], "little") + 1, int.from_bytes(file[27:30], "little") + 1
        case b"VP8L":  # lossless: the same in 14 bits
            bits = int.from_bytes(file[21:25], "little")
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8 ":  # lossy: the low 14 bits of two words
            width, height = struct.unpack_from("<HH", file, 26)
            return width & 0x3FFF, height & 0x3FFF
    raise Unreadable


def _check_size(size: Size) -> None:
    if max(size) > MAX_SIDE:
        raise TooLarge
