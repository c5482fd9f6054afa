"""A reply as every API's writer reads it. No event carries empty text."""

from typing import TypeAlias

from msgspec import Struct


class Thought(Struct, frozen=True, gc=False):
    text: str


class Text(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    name: str  # as the model wrote it, namespace included


class CallArguments(Struct, frozen=True, gc=False):
    """The next piece of the open call's arguments. With its `CallEnd`, the pieces make one JSON object."""

    text: str


class CallEnd(Struct, frozen=True, gc=False):
    """Missing only for a last call that the reply's end cut off."""


Event: TypeAlias = Thought | Text | CallStart | CallArguments | CallEnd
