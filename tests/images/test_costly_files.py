"""Files whose structure, and not their pixels, would keep a decoder busy or fill the log."""

import struct
import warnings
import zlib

import pytest

from scheduler_bridge.images.files import Unreadable, decode, read_header
from tests.images.files import plain, png_chunk, png_header

GIF, JPEG, PNG = (plain(format=each) for each in ("GIF", "JPEG", "PNG"))
FRAME = GIF.index(b",", 13)


def with_exif_segment(data, count=1):
    return JPEG[:2] + (b"\xff\xe1" + struct.pack(">H", len(data) + 8) + b"Exif\0\0" + data) * count + JPEG[2:]


FILES = {
    "a GIF's comment in tiny blocks": GIF[:FRAME] + b"!\xfe" + b"\1a" * 5000 + b"\0" + GIF[FRAME:],
    "padding in a GIF": GIF[:FRAME] + bytes(10_000) + GIF[FRAME:],
    "padding in a JPEG": JPEG[:2] + b"\xff" * 10_000 + JPEG[2:],
    "a JPEG's EXIF in many segments": with_exif_segment(b"a", 65),
    "empty chunks of pixels in a PNG": PNG[:33] + png_chunk(b"IDAT", b"") * 70_000 + PNG[33:],
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_too_many_pieces_is_unreadable(name):
    with pytest.raises(Unreadable):
        decode(read_header(FILES[name]))


def test_the_tallest_png_may_have_a_chunk_for_each_row():
    stream = zlib.compressobj()
    rows = [stream.compress(bytes(5)) + stream.flush(zlib.Z_SYNC_FLUSH) for _ in range(8192)]
    chunks = b"".join(png_chunk(b"IDAT", data) for data in (*rows, stream.flush()))
    assert decode(read_header(PNG[:8] + png_header(1, 8192) + chunks + png_chunk(b"IEND", b""))) == 1


@pytest.mark.parametrize(("mark", "order"), [(b"II", "<"), (b"MM", ">")])
def test_broken_exif_entries_log_nothing_and_hide_no_orientation(mark, order):
    entries = [struct.pack(f"{order}HHII", tag, 7, 2**20, 8) for tag in range(200)]
    entries.append(struct.pack(f"{order}HHIH2x", 274, 3, 1, 6))
    exif = mark + struct.pack(f"{order}HIH", 42, 8, len(entries)) + b"".join(entries)
    for file in (with_exif_segment(exif), PNG[:33] + png_chunk(b"eXIf", exif) + PNG[33:]):
        with warnings.catch_warnings(record=True, action="always") as logged:
            assert decode(read_header(file)) == 6
        assert not logged
