"""The tokens that give a reply its structure.

A mark counts only as its own token id. The same characters in ordinary tokens are text: that is how a model
copies a file that quotes one. So between the decoder and the parser each mark travels as a stand-in, a lone
surrogate, which no decoded text can contain.
"""

import re
from collections.abc import Collection

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
DSML = "｜DSML｜"

STAND_INS = {mark: chr(0xD800 + index) for index, mark in enumerate((THINK_OPEN, THINK_CLOSE, DSML))}
ANY_STAND_IN = re.compile(f"[{''.join(STAND_INS.values())}]")
_SPELLINGS = {ord(stand_in): mark for mark, stand_in in STAND_INS.items()}


def spell(text: str) -> str:
    """Write out the marks that turned out to be only text."""
    return text if text.isascii() else text.translate(_SPELLINGS)


class SpeltMarks:
    """Finds marks by their spelling, for a tokenizer that lacks their tokens, and under a grammar."""

    def __init__(self) -> None:
        self.held = ""  # what may be the start of one

    def feed(self, text: str, marks: Collection[str]) -> str:
        text, self.held = self.held + text, ""
        for mark in marks:
            text = text.replace(mark, STAND_INS[mark])
        for mark in marks:
            for at in range(max(0, len(text) - len(mark) + 1), len(text)):
                if text[at] == mark[0] and mark.startswith(text[at:]):
                    text, self.held = text[:at], text[at:]
                    return text
        return text
