"""One reply in the making: a scheduler's outputs in, events out."""

from collections.abc import Iterable, Sequence
from typing import Literal

from gateway.reply.events import CallEnd, CallStart, Event, Text
from gateway.reply.reader import Reader
from scheduler_bridge.protocol import Finish, Ids, Logprobs, Output, Submit

NEVER = 2**62
_TAKEN = Logprobs(0.0)


class Choice:
    """One of a request's replies: the ids so far, what they were read as, and how it ended."""

    def __init__(
        self, index: int, request: Submit, prompt_ids: Ids, reader: Reader, *, keep_stop: bool
    ) -> None:
        self.index = index
        self.request = request
        self.prompt_ids = prompt_ids
        self.reader = reader
        self.ids: list[int] = []  # generated so far, with the one that ended the reply
        self.text_ids = 0  # how many of them were read as text
        self.logprobs: list[Logprobs] = []  # one for each of `ids`, if asked for
        self.prompt_logprobs_from: int | None = None  # as asked, even if no id is that far into the prompt
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.finish: Literal["stop", "length", "abort"] | None = None
        self.matched: str | int | None = None  # the stop string or id
        self.events: list[Event] = []  # every event so far; a streamed reply keeps none
        self.unread: list[Output] = []
        self.repairs: list[str] = []  # the kind of each repair, apart from those that the reader counts
        # From this many ids on, `read` always goes through `_read`, where `TurnChoice` checks the reasoning.
        self._check_at = NEVER
        self._keep_stop = keep_stop
        self._last_call_event: type[Event] | None = None

    @property
    def called_tools(self) -> bool:
        """Whether it ended by handing over whole calls. A reply that was cut off did not."""
        return self.finish == "stop" and self._last_call_event is CallEnd

    @property
    def in_call(self) -> bool:
        """Once it has ended: whether the model set out to make a call that is not whole."""
        return self.reader.ended_in_call

    def read(self) -> list[Event]:
        """Turn the unread outputs into events. Afterwards `finish` says whether the reply is over."""
        output = self.unread[-1]
        is_plain = len(self.unread) == 1 and not (output.finish or output.logprobs or output.cached_tokens)
        if is_plain and len(self.ids) + len(output.ids) < self._check_at:
            # Nearly every token goes this way, which builds no list.
            self.ids += self.unread.pop().ids
            events = self._feed(output.ids)
            return events if self.reader.stop is None else events + self._end([], None)
        outputs, self.unread = self.unread, []
        new_ids: list[int] = []
        for output in outputs:
            new_ids += output.ids
            self.logprobs += output.logprobs
            self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
            if output.cached_tokens and "empty_turn" not in self.repairs:
                self.cached_tokens = min(output.cached_tokens, len(self.prompt_ids))
        self.ids += new_ids
        return self._read(new_ids, outputs[-1].finish)

    def take_logprobs(self, start: int, end: int | None) -> list[Logprobs]:
        """For a writer, which gets each position once. With 20 alternatives, a position takes 3 kB."""
        taken = self.logprobs[start:end]
        self.logprobs[start:end] = [_TAKEN] * len(taken)
        return taken

    def _read(self, new_ids: list[int], finish: Finish | None) -> list[Event]:
        last = [new_ids.pop()] if finish == "stop" and new_ids else []
        events = self._feed(new_ids)
        if finish or self.reader.stop is not None:
            events += self._end(last, finish)
        return events

    def _feed(self, ids: Sequence[int]) -> list[Event]:
        events = self.reader.feed(ids)
        self.text_ids = self.reader.token_count
        for event in events:
            if type(event) is CallStart or type(event) is CallEnd:
                self._last_call_event = type(event)
        return events

    def _end(self, last: list[int], finish: Finish | None) -> list[Event]:
        """`last` holds the id that stopped the reply, if one did. The reader has not seen it."""
        return self._close(last, finish, by_model=finish == "stop")

    def _close(self, last: list[int], finish: Finish | None, *, by_model: bool) -> list[Event]:
        reader = self.reader
        events = self._feed(last) if self._keep_stop else []
        for event in reader.finish(by_model):
            events.append(event)
            if type(event) is CallStart or type(event) is CallEnd:
                self._last_call_event = type(event)
        self.finish = "abort" if finish == "error" else finish
        self.matched = last[0] if last else None
        if reader.stop is not None:
            self.finish, self.matched = "stop", reader.stop
            del self.ids[self.text_ids :], self.logprobs[self.text_ids :]
        return events


def plain_text(events: Iterable[Event]) -> str:
    return "".join([event.text for event in events if type(event) is Text])
