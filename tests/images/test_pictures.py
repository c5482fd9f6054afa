"""From a file to a count of tokens, and to the picture that an engine is handed."""

import json
import random
import struct
import subprocess
import sys
from io import BytesIO

import pytest
from PIL import Image, ImageOps

from scheduler_bridge.errors import StartupError
from scheduler_bridge.images import pictures
from scheduler_bridge.images.files import TooLarge, Unreadable, image_digest
from scheduler_bridge.images.pictures import Pictures, prepare
from scheduler_bridge.images.vision import read_vision
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import PromptImage
from tests.images.files import FILES, VECTORS, VISION, plain, png_chunk, png_claiming, png_header, saved

FORMATS = ["PNG", "JPEG", "GIF", "WEBP"]


def prepared(file, low_detail=False):
    return prepare(file, VISION, low_detail=low_detail)


def middle(picture):
    return picture.getpixel((picture.width // 2, picture.height // 2))


@pytest.mark.parametrize("vector", [each for each in VECTORS if each["kind"] == "size"], ids=str)
def test_sizes_and_counts_are_the_references(vector):
    is_low = vector["detail"] == "low"
    expected = vector["recipe" if is_low else "engines"]  # the engines ignore `detail`
    picture = Image.new("1", (vector["width"], vector["height"]))
    size = prepared(saved(picture, orientation=vector.get("exif_orientation")), is_low).size
    assert VISION.fitted(size) == (expected["width"], expected["height"])
    assert VISION.tokens(size) == expected["tokens"]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_picture_is_turned_upright_once(format, orientation):
    noise = Image.frombytes("RGB", (60, 40), random.Random(0).randbytes(7200))
    file = saved(noise, format, orientation)
    upright = ImageOps.exif_transpose(Image.open(BytesIO(file)))
    picture = prepared(file)
    assert picture.tobytes() == prepared(saved(upright)).tobytes()
    assert ImageOps.exif_transpose(picture).tobytes() == picture.tobytes()


@pytest.mark.parametrize(
    ("file", "color"),
    [
        (saved(Image.new("RGBA", (9, 9), (0, 0, 0, 0))), (253, 253, 253)),
        (saved(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "WEBP", lossless=True), (253, 253, 253)),
        (saved(Image.new("LA", (9, 9), (1, 128))), (127, 127, 127)),
        (saved(Image.new("P", (9, 9), 0), "GIF", transparency=0), (253, 253, 253)),
        (saved(Image.new("RGB", (9, 9), (1, 2, 3)), transparency=(1, 2, 3)), (253, 253, 253)),
        (saved(Image.new("I;16", (9, 9), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("CMYK", (9, 9), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (plain(color="red", format="GIF", append_images=[Image.new("RGB", (64, 48))]), (255, 0, 0)),
    ],
    ids=["alpha", "webp", "half", "palette", "colour key", "16 bits", "cmyk", "first frame"],
)
def test_every_kind_of_pixel_becomes_rgb(file, color):
    picture = prepared(file)
    assert (picture.mode, middle(picture)) == ("RGB", color)


def test_broken_metadata_does_not_spoil_a_picture():
    file = plain(color="red")
    assert middle(prepared(file[:33] + png_chunk(b"eXIf", b"not EXIF") + file[33:])) == (255, 0, 0)


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_read_or_refused_by_name(format):
    rng = random.Random(0)
    whole = saved(Image.frombytes("RGB", (32, 32), rng.randbytes(3072)), format)
    with pytest.raises(Unreadable):
        prepared(whole[: len(whole) // 2])
    for _ in range(40):
        file = bytearray(whole[: rng.choice([rng.randrange(1, 40), None])])
        file[rng.randrange(min(len(file), 200))] = rng.randrange(256)
        try:
            assert prepared(bytes(file)).mode == "RGB"
        except (Unreadable, TooLarge):
            continue


@pytest.mark.parametrize("format", ["BMP", "TIFF", "EPS", "PPM"])
def test_no_other_format_is_opened(format):
    with pytest.raises(Unreadable):
        prepared(plain(format=format))


def test_a_jpeg_of_endless_scans_is_refused():
    file = plain(format="JPEG", progressive=True)
    assert prepared(file)
    with pytest.raises(Unreadable):
        prepared(file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 600 + file[-2:])


@pytest.mark.parametrize(
    "options",
    [
        *({"format": format} for format in FORMATS),
        *({"format": "WEBP", key: 1} for key in ("lossless", "orientation")),
    ],
    ids=str,
)
def test_the_longest_side_is_the_limit(options):
    for size in ((8192, 2), (2, 8192)):
        assert prepared(plain(size, **options))
    for size in ((8193, 2), (2, 8193)):
        with pytest.raises(TooLarge):
            prepared(plain(size, **options))


UNDER_A_CAP = """
import resource, sys, psutil
from pathlib import Path
from scheduler_bridge.images.files import TooLarge, read_header
cap = psutil.Process().memory_info().vms + 32 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in sys.argv[1:]:
    try:
        read_header(Path(name).read_bytes())
    except TooLarge:
        print(Path(name).name)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_small_file_of_a_huge_picture_is_turned_away_under_a_memory_cap(tmp_path):
    side = 13_000  # under Pillow's own limit
    jpeg, gif, webp = (bytearray(plain(format=format, orientation=1)) for format in FORMATS[1:])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<HH", gif, 6, side, side)
    webp[24:30] = (side - 1).to_bytes(3, "little") * 2
    within_sides = webp[:24] + (8192 - 1).to_bytes(3, "little") * 2 + webp[30:]
    frame = bytearray(plain(format="GIF", disposal=2, duration=10))
    struct.pack_into("<HH", frame, frame.rindex(b",\0\0\0\0") + 5, side, side)
    files = {
        "png": png_claiming(side, side),
        "second header": png_claiming(1, 1, png_header(side, side)),
        "jpeg": jpeg,
        "gif": gif,
        "gif frame": frame,
        "webp": webp,
        "webp of legal sides": within_sides,
    }
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    command = [sys.executable, "-c", UNDER_A_CAP, *(tmp_path / name for name in files)]
    assert subprocess.check_output(command, text=True).splitlines() == list(files)


def described(file, **changes):
    fields = {"digest": image_digest(file, low_detail=False), "offset": 0, "tokens": 200, "file": file}
    return PromptImage(**fields | {"tokens": VISION.tokens((64, 48))} | changes)


async def test_a_picture_is_made_once_for_each_owner_until_it_is_evicted(monkeypatch):
    kept, (red, green, blue) = Pictures(VISION), (described(plain(color=each)) for each in (255, 65280, 9))
    first, second, again = await kept.of("a", [red, green, red])
    assert first is again and middle(first) != middle(second)
    assert kept.get("b", red) is not first
    monkeypatch.setattr(pictures, "MAX_BYTES", 2 * 4 * first.width * first.height)
    await kept.of("a", [red, blue])
    assert kept.get("a", red) is first and kept.get("a", green) is not second


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (described(plain(), tokens=7), "7 at the gateway"),
        (described(plain(), digest=bytes(32)), "does not match its digest"),
        (described(plain(), low_detail=True), "does not match its digest"),
        (described(b"text"), "cannot read"),
    ],
)
def test_an_image_that_is_not_as_described_never_reaches_an_engine(image, message):
    with pytest.raises(ValueError, match=message):
        Pictures(VISION).get("a", image)


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(FILES.config | changes))
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 129264, "content": "<i>"}]}))
    return read_vision(ModelFiles(folder))


def test_only_a_v41_with_an_encoder_reads_images(tmp_path):
    assert with_config(tmp_path).token == "<i>"
    assert with_config(tmp_path, vision_config={"num_hidden_layers": 0}) is None
    assert with_config(tmp_path, vision_config=None) is None
    assert with_config(tmp_path, model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"]) is None
    with pytest.raises(StartupError, match="image_token_id is 5"):
        with_config(tmp_path, image_token_id=5)
    with pytest.raises(StartupError, match="patch_size"):
        with_config(tmp_path, vision_config={"num_hidden_layers": 1, "patch_size": 0})
