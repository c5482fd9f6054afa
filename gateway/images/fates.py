"""Deciding which of a conversation's images the model sees.

An agent sends its history again on every turn, so no image may fail a request: one that cannot be shown
becomes a placeholder. Its fate depends only on itself and on the images before it, so a new image never
changes the prompt's beginning, and a resumed turn need not look at the old ones.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from PIL import Image

from gateway.conversation.images import Omission, SentImage
from gateway.images.inline import NotInline, read_inline
from gateway.threads import in_thread
from scheduler_bridge.images.files import (
    MAX_SIDE,
    MAX_WEBP_PIXELS,
    TooLarge,
    Unreadable,
    decode,
    image_digest,
    read_header,
    shown_size,
)
from scheduler_bridge.images.vision import Vision
from scheduler_bridge.protocol import PromptImage

MAX_FILE_BYTES = 32 * 2**20
MAX_TOTAL_BYTES = 64 * 2**20
MAX_TOTAL_PIXELS = 2**31  # bounds the decoding that one request can ask for; a thousand screenshots of 1080p
MAX_VERDICTS = 32_768
THREADS = 2  # which also bounds the memory of the decoders
SLICE_S = 0.02  # after this, a request's next image waits behind those of other requests

NOT_INLINE = Omission("not_inline", "only inline images are read, and no URL or file id is fetched")
UNREADABLE = Omission("unreadable", "it is not a whole PNG, JPEG, GIF or WebP file")
FILE_TOO_LARGE = Omission("too_large", f"its file is larger than {MAX_FILE_BYTES // 2**20} MiB")
PICTURE_TOO_LARGE = Omission(
    "too_large", f"a side may have {MAX_SIDE} pixels, and a WebP {MAX_WEBP_PIXELS} in all"
)
TOO_MANY_BYTES = Omission("too_many", f"a conversation may have {MAX_TOTAL_BYTES // 2**20} MiB of images")
TOO_MANY_PIXELS = Omission("too_many", f"a conversation may have {MAX_TOTAL_PIXELS} pixels of images")

_threads = ThreadPoolExecutor(THREADS, thread_name_prefix="images")


class Spent(NamedTuple):
    """How much of a conversation's limits is used."""

    images: int = 0  # inline ones, whether or not they could be read
    file_bytes: int = 0  # of those that are shown
    pixels: int = 0  # of those that went to a decoder


class Fate(Struct, frozen=True, gc=False):
    """What became of one image."""

    item: int  # the index of its message in the whole history
    result: PromptImage | Omission
    spent: Spent  # by this image and those before it

    @property
    def outcome(self) -> str:
        return self.result.outcome if isinstance(self.result, Omission) else "shown"


class _Verdict(NamedTuple):
    """What decoding a file has shown."""

    pixels: int
    tokens: int | None  # None for a broken file behind a good header


class ImageChecker:
    """Gives one model's images their fates. A file is decoded once, to see that it is whole.

    `max_images` says how many images the schedulers take in one prompt, which is 0 if they read none.
    """

    def __init__(self, vision: Vision, max_images: Callable[[], int]) -> None:
        self.vision, self.max_images = vision, max_images
        # By key and digest, least recently used first. No key finds another's.
        self._verdicts: OrderedDict[tuple[str, bytes], _Verdict] = OrderedDict()
        self._lock = threading.Lock()

    def fates(
        self, owner: str, images: Iterable[SentImage], max_images: int, spent: Spent, first_item: int = 0
    ) -> Iterator[Fate]:
        """Blocks. `spent` and `first_item` describe the messages that were skipped before these images."""
        too_many = Omission("too_many", f"a conversation may have {max_images} images")
        for image in images:
            result: PromptImage | Omission
            if image.omission or spent.images >= max_images:
                result = image.omission or too_many
            else:
                result, spent = self._check(owner, image, spent)
            yield Fate(first_item + image.item, result, spent)

    def _check(self, owner: str, image: SentImage, spent: Spent) -> tuple[PromptImage | Omission, Spent]:
        counted = spent._replace(images=spent.images + 1)
        try:
            file, low_detail = read_inline(image.json)
            if len(file) > MAX_FILE_BYTES:
                return FILE_TOO_LARGE, counted
            if spent.file_bytes + len(file) > MAX_TOTAL_BYTES:
                return TOO_MANY_BYTES, counted
            low_detail = low_detail or image.low_detail
            digest = image_digest(file, low_detail=low_detail)
            verdict = self._verdict((owner, digest), file, low_detail, MAX_TOTAL_PIXELS - spent.pixels)
        except NotInline:
            return NOT_INLINE, spent
        except Unreadable:
            return UNREADABLE, counted
        except TooLarge:
            return PICTURE_TOO_LARGE, counted
        if verdict is None:
            return TOO_MANY_PIXELS, counted
        counted = counted._replace(pixels=spent.pixels + verdict.pixels)
        if verdict.tokens is None:
            return UNREADABLE, counted
        shown = PromptImage(digest=digest, offset=0, tokens=verdict.tokens, low_detail=low_detail, file=file)
        return shown, counted._replace(file_bytes=spent.file_bytes + len(file))

    def _verdict(
        self, key: tuple[str, bytes], file: bytes, low_detail: bool, max_pixels: int
    ) -> _Verdict | None:
        """None if the file has more than `max_pixels`, whether or not it is known."""
        with self._lock:
            if verdict := self._verdicts.get(key):
                self._verdicts.move_to_end(key)
                return verdict if verdict.pixels <= max_pixels else None
        header = read_header(file)
        if (pixels := header.width * header.height) > max_pixels:
            return None
        verdict = _Verdict(pixels, self._count_tokens(header, low_detail))
        with self._lock:
            self._verdicts[key] = verdict
            if len(self._verdicts) > MAX_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    def _count_tokens(self, header: Image.Image, low_detail: bool) -> int | None:
        try:
            orientation = decode(header)
        except Unreadable:
            return None
        return self.vision.tokens(shown_size(header.size, orientation, low_detail=low_detail))


async def off_the_loop(fates: Iterator[Fate]) -> list[Fate]:
    """Collect the fates on the decoders' threads, for `SLICE_S` at a time.

    So requests take turns at those threads, and the work stops if the client leaves.
    """
    found: list[Fate] = []
    while not await in_thread(partial(_take_slice, fates, found), _threads):
        pass
    return found


def _take_slice(fates: Iterator[Fate], found: list[Fate]) -> bool:
    """Add to `found` for about `SLICE_S`. Returns whether `fates` is used up."""
    deadline = time.monotonic() + SLICE_S
    for fate in fates:
        found.append(fate)
        if time.monotonic() > deadline:
            return False
    return True


def shown_images(fates: Sequence[Fate]) -> tuple[PromptImage, ...]:
    """In the prompt's order, in which results follow their calls' order and not the body's."""
    shown = [fate.result for fate in fates if isinstance(fate.result, PromptImage)]
    return tuple(sorted(shown, key=lambda image: image.offset))
