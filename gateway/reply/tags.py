"""Finds think marks and DSML tags, of every dialect, in text that arrives in chunks.

No tag has a `<` past its first character. So where tags are does not depend on what the parser
makes of them, and only a chunk's last `<` can begin an unfinished one.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from gateway.prompt.dialects import DSML, THINK_CLOSE, THINK_OPEN

MAX_TAG_CHARS = 512

Kind: TypeAlias = Literal[
    "think_open",
    "think_close",
    "block_open",
    "block_close",
    "call_open",
    "empty_call",
    "call_close",
    "parameter_open",
    "parameter_close",
    "misspelt_close",
]

_BLOCKS = ("function_calls", "tool_calls", "calls")
_CLOSERS: dict[str, Kind] = {"invoke": "call_close", "parameter": "parameter_close"}
_CLOSERS.update(dict.fromkeys(_BLOCKS, "block_close"))

_ATTRIBUTES = r'(?:[^<>"\n]|"[^<"\n]*+")*+'
_CLOSER = rf"</{DSML}(?P<closed> ?[^<>\s]{{0,32}}+ ?)"
_TAG = re.compile(rf"</?think>|<{DSML} ?(?P<opened>\w*+)(?P<attributes>{_ATTRIBUTES})>|{_CLOSER}>?")
_UNFINISHED = re.compile(rf'<{DSML}{_ATTRIBUTES}(?:"[^<"\n]*+)?|{_CLOSER}')
_NAME = re.compile(r'\bname ?= ?"([^"]*)"')
_THINK_STARTS = frozenset(mark[:end] for mark in (THINK_OPEN, THINK_CLOSE) for end in range(1, len(mark)))
_DSML_STARTS = frozenset(mark[:end] for mark in (f"<{DSML}", f"</{DSML}") for end in range(1, len(mark)))


@dataclass(frozen=True, slots=True)
class Tag:
    kind: Kind
    text: str  # as the model wrote it
    name: str = ""
    is_string: bool = False


class Scanner:
    def __init__(self) -> None:
        self.held = ""  # a possible start of a tag, shorter than MAX_TAG_CHARS

    def feed(self, text: str, *, final: bool = False) -> list[Tag | str]:
        """The tags and the text between them, none of it empty. With `final`, `held` is a tag cut off."""
        text, self.held = self.held + text, ""
        if "<" not in text:
            return [text] if text else []
        last = text.rfind("<", -MAX_TAG_CHARS + 1)
        if last >= 0 and _may_become_tag(text[last:]) and not (final and _TAG.match(text, last)):
            text, self.held = text[:last], text[last:]

        items: list[Tag | str] = []
        done = 0
        for found in _TAG.finditer(text):
            if tag := _read(found):
                items += text[done : found.start()], tag
                done = found.end()
        return [item for item in (*items, text[done:]) if item]


def _may_become_tag(text: str) -> bool:
    return text in _THINK_STARTS or text in _DSML_STARTS or _UNFINISHED.fullmatch(text) is not None


def _read(found: re.Match[str]) -> Tag | None:
    text, opened, attributes = found[0], found["opened"], found["attributes"]
    if len(text) > MAX_TAG_CHARS:
        return None
    if found["closed"] is not None:
        return Tag(_CLOSERS.get(found["closed"].strip(), "misspelt_close"), text)
    if opened is None:
        return Tag("think_open" if text == THINK_OPEN else "think_close", text)
    if opened in _BLOCKS:
        return Tag("block_open", text)
    name = _NAME.search(attributes)
    if opened == "invoke" and name and name[1]:
        return Tag("empty_call" if attributes.endswith("/") else "call_open", text, name[1])
    if opened == "parameter" and name:
        return Tag("parameter_open", text, name[1], 'string="true"' in attributes)
    return None
