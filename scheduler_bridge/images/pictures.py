"""An image file as the picture that an engine is handed, made once and then kept.

The engines ignore `detail`, and disagree on transparency. So they get upright RGB pixels with no metadata,
to which there is nothing left to do. SGLang scales every image again on every turn, so that is done here too.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageOps

from scheduler_bridge.images.files import (
    TURNS,
    TooLarge,
    Unreadable,
    decode,
    image_digest,
    read_header,
    shown_size,
)
from scheduler_bridge.images.vision import Vision
from scheduler_bridge.protocol import PromptImage

MAX_BYTES = 4 * 2**30  # 600 screenshots of 1080p, which is as many as one prompt may have
PIXEL_BYTES = 4  # as Pillow stores RGB
THREADS = 2  # which also bounds the memory of the decoders
BACKGROUND = (253, 253, 253)  # DeepSeek's, behind transparent pixels
PADDING = (127, 127, 127)


def prepare(file: bytes, vision: Vision, *, low_detail: bool) -> Image.Image:
    picture = read_header(file)
    orientation = decode(picture)
    size = shown_size(picture.size, orientation, low_detail=low_detail)
    picture = _opaque(picture)
    if orientation in TURNS:
        picture = picture.transpose(TURNS[orientation])
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    # The engine fits whatever it gets. Some very thin sizes would change again, and are left to it.
    fitted = vision.fitted(size)
    if vision.max_wh_ratio is None and vision.fitted(fitted) == fitted:
        picture = ImageOps.pad(picture, fitted, Image.Resampling.BICUBIC, PADDING)
    picture.info = {}  # or an engine would rotate it a second time
    return picture


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode == "I;16":  # `convert` would clip its values, not scale them
        picture = picture.point(lambda value: value / 257)
        picture.info = {}
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    flat = Image.new("RGB", picture.size, BACKGROUND)
    flat.paste(layer, mask=layer)
    return flat


class Pictures:
    """The pictures of recent requests, within `MAX_BYTES`. An engine must not change one."""

    def __init__(self, vision: Vision) -> None:
        self.vision = vision
        self._kept: OrderedDict[tuple[str, bytes], Image.Image] = OrderedDict()  # least recently used first
        self._bytes = 0
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="pictures")

    async def of(self, owner: str, images: Sequence[PromptImage]) -> list[Image.Image]:
        """One at a time, so that a request with many new images does not hold up the others."""
        loop = asyncio.get_running_loop()
        return [
            self._find(owner, image) or await loop.run_in_executor(self._pool, self.get, owner, image)
            for image in images
        ]

    def get(self, owner: str, image: PromptImage) -> Image.Image:
        """Blocks. Raises ValueError if the file is not what the gateway said it was."""
        if picture := self._find(owner, image):
            return picture
        if image_digest(image.file, low_detail=image.low_detail) != image.digest:
            raise ValueError("an image does not match its digest")
        try:
            picture = prepare(image.file, self.vision, low_detail=image.low_detail)
        except (Unreadable, TooLarge) as error:
            raise ValueError("the scheduler cannot read an image that the gateway could") from error
        if (tokens := self.vision.tokens(picture.size)) != image.tokens:
            raise ValueError(f"an image takes {tokens} tokens here and {image.tokens} at the gateway")
        with self._lock:
            if self._kept.setdefault((owner, image.digest), picture) is picture:
                self._bytes += _size_bytes(picture)
            while self._bytes > MAX_BYTES:
                self._bytes -= _size_bytes(self._kept.popitem(last=False)[1])
        return picture

    def _find(self, owner: str, image: PromptImage) -> Image.Image | None:
        with self._lock:
            if picture := self._kept.get((owner, image.digest)):
                self._kept.move_to_end((owner, image.digest))
            return picture


def _size_bytes(picture: Image.Image) -> int:
    return picture.width * picture.height * PIXEL_BYTES
