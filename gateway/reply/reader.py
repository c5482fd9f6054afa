"""One reply's ids to events: decoding, then stop strings, then the parser."""

from collections.abc import Sequence

from gateway.reply.events import Event, Text
from gateway.reply.merging import merged
from gateway.reply.parser import Parser
from gateway.reply.stops import StopMatcher
from gateway.reply.vocabulary import Shown, Vocabulary


class Reader:
    """Reads id by id, so that neither events nor counts depend on how the ids were chunked."""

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
        shown: Shown = "all" if not skip_special_tokens else "markers" if parser else "none"
        self._decoder = vocabulary.decoder(shown, prompt_tail)
        self._stops = StopMatcher(stops, keep=keep_stop) if stops else None
        self._parser = parser

    def feed(self, ids: Sequence[int]) -> list[Event]:
        if len(ids) != 1:
            return merged([event for id in ids for event in self.feed((id,))])
        if self.stop is not None:
            return []
        self.token_count += 1
        text = self._decoder.step(ids[0])
        if self._stops is not None:
            text = self._stops.feed(text)
            self.stop = self._stops.matched
        if (parser := self._parser) is None:
            return [Text(text)] if text else []
        if parser.in_reasoning:
            self.reasoning_tokens += 1
        return parser.feed(text)

    def finish(self) -> list[Event]:
        """Release what was held back. Call it after a stop string too."""
        text = self._decoder.finish() if self.stop is None else ""
        if self._stops is not None:
            text = self._stops.feed(text) + self._stops.finish()
            self.stop = self._stops.matched
        if self._parser is None:
            return [Text(text)] if text else []
        return merged(self._parser.feed(text) + self._parser.finish())
