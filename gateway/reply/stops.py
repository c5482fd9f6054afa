"""Stop strings in text that arrives in chunks."""

from collections.abc import Sequence


class StopMatcher:
    """Finds a reply's stop string: the first to be complete, or the longer of two that end together."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self.matched: str | None = None
        self._stops = sorted(filter(None, stops), key=len, reverse=True)
        self._keep = keep
        # No regex: compiling one for each prompt of a batch would hold the loop.
        self._starts = {stop[0] for stop in self._stops}
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is certain to precede the stop. Only a real start of a stop string is held."""
        if not self._held and self._starts.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched = text[start:end]
            return text[: end if self._keep else start]
        for at in range(max(0, len(text) - len(self._stops[0])), len(text)):
            if text[at] in self._starts and any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
