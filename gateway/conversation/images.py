"""The images that are met while a request's messages are read.

Turns hold only text, and whether an image can be shown takes a decoder to tell, which must not run on the
loop. So an image first leaves a mark in its turn's text. Once the prompt is rendered, `gateway/images/`
replaces each mark with the image's token, or with a placeholder that says why the image was omitted.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from msgspec import Raw, Struct

# It stands on both sides of an image's index. No client sees it, so no client's text can spell it.
MARK = secrets.token_hex(16)

_LOW = Raw(b'"low"')
# The text that stands for an attachment, given its kind (such as "image" or "audio"), its JSON and `detail`.
ReadAttachment: TypeAlias = Callable[[str, Raw, Raw], str]


class Omission(NamedTuple):
    outcome: str  # for the log and the metrics
    reason: str  # for the model

    @property
    def placeholder(self) -> str:
        return f"[image omitted: {self.reason}]"


TEXT_ONLY = Omission("text_only", "this model reads only text")
MISPLACED = Omission("misplaced", "images are read only in users' messages and tools' results")


def placeholder(kind: str, *, sees: bool) -> str:
    """For an attachment of a kind that the model does not read."""
    return f"[{kind} omitted: {TEXT_ONLY.reason}{' and images' if sees else ''}]"


class SentImage(Struct, frozen=True, gc=False):
    item: int  # the index of its message
    json: Raw  # a URL or base64, bare or in an object
    low_detail: bool = False
    omission: Omission | None = None  # if that was plain without looking at it


class ImageReader:
    """Collects the images of one reading of a request, in the order of its body."""

    __slots__ = ("has_marks", "item", "sees", "sent")

    def __init__(self, *, sees: bool) -> None:
        self.sees = sees
        self.sent: list[SentImage] = []
        self.item = 0  # the index of the message that is being read
        self.has_marks = False

    def show(self, kind: str, json: Raw, detail: Raw) -> str:
        if kind != "image" or not self.sees:
            return self.omit(kind, json, detail)
        self.has_marks = True
        self.sent.append(SentImage(self.item, json, detail == _LOW))
        return f"{MARK}{len(self.sent) - 1}{MARK}"

    def omit(self, kind: str, json: Raw, _detail: Raw) -> str:
        """For a place in which the model has never seen an image, such as its own turn."""
        if kind != "image":
            return placeholder(kind, sees=self.sees)
        omission = MISPLACED if self.sees else TEXT_ONLY
        self.sent.append(SentImage(self.item, json, omission=omission))
        return omission.placeholder
