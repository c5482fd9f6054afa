"""Grouping a reply's events into parts, which Messages calls content blocks and Responses output items."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from gateway.reply.events import CallArguments, CallEnd, CallStart, Event, Thought


@dataclass(slots=True)
class ReplyPart:
    """One thought, text or tool call of a reply."""

    kind: Literal["thought", "text", "call"]
    name: str = ""  # of the tool, for a call
    closed: bool = False  # false for a call that was cut off
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartSplitter(ABC):
    """Decides where parts begin and end. A subclass says which bytes to send at each step.

    One part is open at a time. A call lasts from its `CallStart` to its `CallEnd`. A thought or a text
    lasts until an event of another kind arrives.
    """

    def __init__(self) -> None:
        self._part: ReplyPart | None = None  # the open one
        self._index = -1  # of the latest part

    def split(self, events: Iterable[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, CallStart):
                frames.append(self._open_part(ReplyPart("call", event.name)))
            elif isinstance(event, CallEnd):
                assert self._part
                self._part.closed = True
                frames.append(self._close_part())
            else:
                if not isinstance(event, CallArguments):
                    kind: Literal["thought", "text"] = "thought" if isinstance(event, Thought) else "text"
                    if self._part is None or self._part.kind != kind:
                        frames.append(self._open_part(ReplyPart(kind)))
                assert self._part
                frames.append(self._on_text(self._part, event.text))
        return b"".join(frames)

    def _open_part(self, part: ReplyPart) -> bytes:
        end_of_previous = self._close_part()
        self._part, self._index = part, self._index + 1
        return end_of_previous + self._on_start(part)

    def _close_part(self, *, ends_reply: bool = False) -> bytes:
        part, self._part = self._part, None
        return self._on_end(part, ends_reply) if part else b""

    @abstractmethod
    def _on_start(self, part: ReplyPart) -> bytes: ...

    @abstractmethod
    def _on_text(self, part: ReplyPart, text: str) -> bytes:
        """A subclass that needs the part's whole text appends `text` to its `pieces`."""

    @abstractmethod
    def _on_end(self, part: ReplyPart, ends_reply: bool) -> bytes: ...


class _Collector(PartSplitter):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[ReplyPart] = []

    def _on_start(self, part: ReplyPart) -> bytes:
        self.parts.append(part)
        return b""

    def _on_text(self, part: ReplyPart, text: str) -> bytes:
        part.pieces.append(text)
        return b""

    def _on_end(self, part: ReplyPart, ends_reply: bool) -> bytes:
        return b""


def parts(events: Iterable[Event]) -> list[ReplyPart]:
    """The parts of a reply that is not streamed."""
    collector = _Collector()
    collector.split(events)
    return collector.parts
