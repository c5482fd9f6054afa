"""The ids that stand for an image in a prompt, from the gateway's tokenizer up to an engine's adapter.

To the model, an image is one id, repeated. Two images of one size would then look alike to everything that
compares or hashes prompts. So in Forebay an image's positions hold its digest, repeated, with the top bit of
each id set. Such a prompt has its true length, differs from another where their images do, and is refused by
a scheduler that knows nothing of images, because no vocabulary has such ids.
"""

from collections.abc import Sequence

import numpy as np

from scheduler_bridge.protocol import ID_DTYPE, Ids, PromptImage

FIRST_STAND_IN = 2**31


def stand_ins(digest: bytes, tokens: int) -> Ids:
    words = np.frombuffer(digest * (tokens * ID_DTYPE.itemsize // len(digest) + 1), ID_DTYPE, tokens)
    return words | np.uint32(FIRST_STAND_IN)


def as_model_ids(ids: Ids, image_id: int) -> Ids:
    """What the model computes on: the image token at each of an image's positions."""
    return np.where(ids >= FIRST_STAND_IN, np.uint32(image_id), ids)


def collapse(ids: Ids, images: Sequence[PromptImage], image_id: int) -> Ids:
    """What the engines take: one image token for each image, which they expand themselves."""
    one = np.array([image_id], ID_DTYPE)
    parts: list[Ids] = []
    start = 0
    for image in images:
        parts += ids[start : image.offset], one
        start = image.offset + image.tokens
    return np.concatenate([*parts, ids[start:]])


def are_in_place(ids: Ids, images: Sequence[PromptImage]) -> bool:
    """Whether the images are in order, and each has its own stand-ins where it says."""
    end = 0
    for image in images:
        if image.offset < end or (end := image.offset + image.tokens) > len(ids):
            return False
        if ids[image.offset : end].tobytes() != stand_ins(image.digest, image.tokens).tobytes():
            return False
    return True
