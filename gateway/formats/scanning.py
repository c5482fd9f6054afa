"""What the families that write `<tool_call>` share: finding patterns in text that arrives in chunks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.reply.tags import Schemas, Tag

OPEN, CLOSE = "<tool_call>", "</tool_call>"

# Steps of a pattern. Every run has a limit, so the text that is held back has one too.
SPACE = r"[ \t\r\n]{0,256}+"
NAME = r'([^\s<>"\\{}]{1,256}+)'  # a tool's
END_OF_REPLY = r"\Z"


def literal(text: str) -> tuple[str, ...]:
    """One step for each character."""
    return tuple(map(re.escape, text))


@dataclass(frozen=True)
class Pattern:
    """Text to look for, as steps: regular expressions that each match one character or a run of like ones.

    A chunk may end after any step but the last, which must not be a run. One step may capture a name.
    """

    kind: str
    steps: Sequence[str]
    followed_by: Sequence[str] = ()  # must come next, and is not part of the pattern

    def whole(self) -> str:
        return f"{''.join(self.steps)}(?={''.join(self.followed_by)})"

    def unfinished(self) -> str:
        """Matches each proper beginning of the pattern that reaches the end of the text."""
        if len(self.steps) + len(self.followed_by) == 1:
            return "(?!)"
        first, *middle, _ = *self.steps, *self.followed_by
        return first + "".join(rf"(?:\Z|{step}" for step in middle) + r"\Z" + ")" * len(middle)


class PatternSet:
    """The patterns that count at one place in a reply. Where two begin together, the first one wins."""

    def __init__(self, *patterns: Pattern, is_plain: bool = False) -> None:
        self.is_plain = is_plain  # text passes unchanged, and only `<` or white space can begin a pattern
        whole = [f"(?P<{pattern.kind}_{index}>{pattern.whole()})" for index, pattern in enumerate(patterns)]
        unfinished = "|".join(pattern.unfinished() for pattern in patterns)
        self.at_end = re.compile("|".join(whole))
        self.so_far = re.compile("|".join([f"(?P<unfinished>{unfinished})", *whole]))


class PatternScanner(ABC):
    """Cuts a reply into patterns and the text between them. A family says what each one means."""

    gap = None

    def __init__(self, tools: Schemas, state: PatternSet) -> None:
        self.held = ""  # a possible start of a pattern
        self._tools = tools
        self._state = state
        self._items: list[Tag | str] = []

    @property
    def is_idle(self) -> bool:
        return self._state.is_plain and not self.held

    @property
    def holds_arguments(self) -> bool:
        return False

    def feed(self, text: str) -> list[Tag | str]:
        text, self.held, self._items = self.held + text, "", []
        self._scan(text, final=False)
        return self._items

    def finish(self) -> list[Tag | str]:
        text, self.held, self._items = self.held, "", []
        if text.startswith(OPEN):  # a call was begun, so this is a block that never gets its call
            return [Tag("block_open", text)]
        self._scan(text, final=True)
        return self._items

    def _scan(self, text: str, *, final: bool) -> None:
        done = 0
        while found := (self._state.at_end if final else self._state.so_far).search(text, done):
            if found.start() > done:
                state = self._state
                self._on_text(text[done : found.start()])
                done = found.start()
                if self._state is not state:
                    continue
            if found.lastgroup == "unfinished":
                self.held = found[0]
                return
            assert found.lastgroup
            name = next((group for group in found.groups()[found.lastindex :] if group is not None), "")
            self._on_pattern(found.lastgroup.rpartition("_")[0], found[0], name)
            done = found.end()
        if done < len(text):
            self._on_text(text[done:])

    def _on_text(self, text: str) -> None:
        self._items.append(text)

    @abstractmethod
    def _on_pattern(self, kind: str, text: str, name: str) -> None:
        """Add to `_items`, and set `_state`."""
