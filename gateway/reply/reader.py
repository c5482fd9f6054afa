"""One reply's ids to events: decoding, then the parser, then stop strings."""

from collections.abc import Collection, Sequence

from gateway.reply.events import Event, Text
from gateway.reply.marks import DSML, THINK_CLOSE, THINK_OPEN, SpeltMarks
from gateway.reply.merging import merged
from gateway.reply.parser import Parser, State
from gateway.reply.stops import StopMatcher
from gateway.reply.tags import Repair
from gateway.reply.vocabulary import Shown, Vocabulary


class Reader:
    """Reads id by id, so that neither events nor counts depend on how the ids were chunked.

    Without a parser, all of the reply is text. A stop string matches only in text, never in reasoning or
    in a call.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        parser: Parser | None,
        *,
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
        prompt_tail: Sequence[int] = (),
    ) -> None:
        self.stop: str | None = None  # once one has matched, nothing more is read
        self.token_count = 0  # up to the id that completed the stop string
        self.reasoning_tokens = 0  # with the id that ended the reasoning
        shown: Shown = "markers" if parser else "none" if skip_special_tokens else "all"
        self._decoder = vocabulary.decoder(shown, prompt_tail)
        self._stops = StopMatcher(stops, keep=keep_stop) if stops else None
        self._parser = parser
        self._missing_marks = vocabulary.missing_marks
        reads_spellings = parser and (self._missing_marks or (parser.under_grammar and parser.tools))
        self._spelt = SpeltMarks() if reads_spellings else None

    @property
    def in_reasoning(self) -> bool:
        return self._parser is not None and self._parser.in_reasoning

    @property
    def is_empty(self) -> bool:
        """Whether the model, ending here, would have given no call, and no text but white space."""
        if self._parser is None or not self._parser.is_empty:
            return False
        return self._parser.in_reasoning or not (self._spelt and self._spelt.held)

    @property
    def ended_in_call(self) -> bool:
        """After `finish`: whether the model set out to make a call that is not whole."""
        return self._parser is not None and self._parser.ended_in_call

    @property
    def repairs(self) -> Sequence[Repair]:
        return self._parser.repairs if self._parser else ()

    def feed(self, ids: Sequence[int]) -> list[Event]:
        if len(ids) != 1:
            return merged([event for id in ids for event in self.feed((id,))])
        if self.stop is not None:
            return []
        self.token_count += 1
        text = self._decoder.step(ids[0])
        events: list[Event]
        if (parser := self._parser) is None:
            events = [Text(text)] if text else []
        else:
            if parser.in_reasoning:
                self.reasoning_tokens += 1
            if self._spelt is not None:
                text = self._spelt.feed(text, self._marks_by_spelling(parser))
            events = parser.feed(text)
        return events if self._stops is None else self._until_stop(self._stops, events)

    def finish(self, by_model: bool = False) -> list[Event]:
        """Release what was held back. `by_model`: the model ended the reply itself."""
        if self.stop is not None:
            return []
        text = (self._spelt.held if self._spelt else "") + self._decoder.finish()
        events: list[Event]
        if self._parser is None:
            events = [Text(text)] if text else []
        else:
            events = self._parser.feed(text) if text else []
            events += self._parser.finish(by_model=by_model)
        if self._stops is not None:
            events = self._until_stop(self._stops, events)
            if held := self._stops.finish():
                events.append(Text(held))
        return merged(events)

    def _marks_by_spelling(self, parser: Parser) -> Collection[str]:
        """A spelt think mark counts only where it changes something. A grammar starts after the reasoning."""
        marks = []
        if parser.state is State.START and THINK_OPEN in self._missing_marks:
            marks.append(THINK_OPEN)
        elif parser.in_reasoning and THINK_CLOSE in self._missing_marks:
            marks.append(THINK_CLOSE)
        if parser.tools and (
            DSML in self._missing_marks or (parser.under_grammar and not parser.in_reasoning)
        ):
            marks.append(DSML)
        return marks

    def _until_stop(self, stops: StopMatcher, events: list[Event]) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if text := stops.feed(event.text) if type(event) is Text else stops.finish():
                kept.append(Text(text))
            if stops.matched is not None:
                self.stop = stops.matched
                break
            if type(event) is not Text:
                kept.append(event)
        return merged(kept)
