"""Image files, and the parts in which each API carries one."""

import base64
import json
import struct
import zlib
from io import BytesIO
from pathlib import Path

from PIL import ExifTags, Image

from loadtest.v4_folder import v4_folder
from scheduler_bridge.images.vision import read_vision
from scheduler_bridge.model_files import ModelFiles

FILES = ModelFiles(v4_folder("v41-vision"))
VISION = read_vision(FILES)
IMAGE = "<｜deepseek_image｜>"
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
VECTORS = [
    json.loads(line)
    for line in (Path(__file__).parent.parent / "vectors" / "images.jsonl").read_text("utf-8").splitlines()
]


def saved(picture, format="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    picture.save(file := BytesIO(), format, **options)
    return file.getvalue()


def plain(size=(64, 48), color=0, format="PNG", **options):
    """A file of one colour. Each number is another colour."""
    return saved(Image.new("RGB", size, color), format, **options)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_header(width, height):
    return png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))


def png_claiming(width, height, *chunks):
    """A good header with too few pixels behind it."""
    pixels = png_chunk(b"IDAT", zlib.compress(bytes(4096))[:-8])
    return b"\x89PNG\r\n\x1a\n" + png_header(width, height) + b"".join(chunks) + pixels


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(path, file, **fields):
    """`file` may be a URL instead."""
    url = file if isinstance(file, str) else data_url(file)
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url, **fields}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, **fields}
    if isinstance(file, str):
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url[22:]}}


def text_part(path, text):
    return {"type": "input_text" if path == RESPONSES else "text", "text": text}


def call_and_result(path, call_id, parts):
    """The items of an assistant's call for a screenshot, and of its result."""
    if path == CHAT:
        call = {"id": call_id, "type": "function", "function": {"name": "shot", "arguments": "{}"}}
        return [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": parts},
        ]
    if path == MESSAGES:
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": "shot", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": parts}]},
        ]
    return [
        {"type": "function_call", "call_id": call_id, "name": "shot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": parts},
    ]


def body(path, *items):
    if path == RESPONSES:
        return {"model": "default", "input": list(items), "reasoning": {"effort": "none"}}
    return {"model": "default", "messages": list(items), "max_tokens": 2, "thinking": {"type": "disabled"}}


def user(*parts):
    return {"role": "user", "content": list(parts)}
