"""DSML, the markup in which DeepSeek V3.2, V4 and V4.1 write calls. `｜DSML｜` is one token, the marker.

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="view">
    <｜DSML｜parameter name="path" string="true">a.txt</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

The scanner reads every dialect's tags, and recognises a misspelt one by where it stands and what it names.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gateway.formats import grammar
from gateway.json_types import JsonObject
from gateway.reply.marks import DSML, STAND_INS
from gateway.reply.schemas import declared_parameters
from gateway.reply.tags import Repair, Schemas, Tag, TagKind

GAP = "\n\n"
MAX_TAG_CHARS = 512

_MARKER = STAND_INS[DSML]
_BLOCKS = ("function_calls", "tool_calls", "calls")
_CLOSERS: dict[str, TagKind] = {"invoke": "call_close", "parameter": "parameter_close"}
_CLOSERS.update(dict.fromkeys(_BLOCKS, "block_close"))

# No tag has a `<` past its first character, so only a chunk's last `<` can begin an unfinished one.
_OPENING = rf'<(?!/)(?P<marker>{_MARKER}?) ?(?P<word>[^\s<>="/]*+)(?P<attributes>(?:[^<>"\n]|"[^<"\n]*+")*+)'
_CLOSING = rf"</(?P<marker>{_MARKER}?) ?(?P<word>[^<>\s]{{0,64}}+) ?"
_OPENER, _UNFINISHED_OPENER = re.compile(f"{_OPENING}>"), re.compile(f'{_OPENING}(?:"[^<"\n]*+)?')
_CLOSER, _UNFINISHED_CLOSER = re.compile(f"{_CLOSING}>?"), re.compile(_CLOSING)
_QUOTES = "\"'“”‘’"
_VALUE = rf' ?= ?(?:"([^"]*)"|[{_QUOTES}]?([^\s/{_QUOTES}]*))'
_NAME, _STRING_FLAG = re.compile(rf"(?:\bname|^){_VALUE}"), re.compile(rf"\bstring{_VALUE}")
_ATTRIBUTE = re.compile(rf"(?:\b(?P<key>\w++)|^){_VALUE}[{_QUOTES}]?")


@dataclass(frozen=True, slots=True)
class DsmlFormat:
    name: ClassVar[str] = "dsml"
    markers: ClassVar[tuple[str, ...]] = (DSML,)
    gap: ClassVar[str] = GAP

    block: str
    invoke: str
    xgrammar_style: str

    def scanner(self, tools: Schemas) -> "DsmlScanner":
        return DsmlScanner(tools)

    def grammar(
        self, tools: Sequence[tuple[str, JsonObject | None]], *, parallel: bool, in_block: bool
    ) -> list[JsonObject]:
        calls = grammar.one_or_more([self._call(*tool) for tool in tools], at_most_one=not parallel)
        rest = [calls, grammar.literal(f"</{DSML}{self.block}>")]
        return rest if in_block else [grammar.literal(f"<{DSML}{self.block}>\n"), *rest]

    def _call(self, name: str, schema: JsonObject | None) -> JsonObject:
        if schema is None:
            arguments = grammar.text_without(DSML + self.invoke, DSML + self.block)
        else:
            arguments = grammar.json_value(schema, self.xgrammar_style, grammar.ARGUMENT_SPACES)
        return grammar.tag(f'<{DSML}{self.invoke} name="{name}">\n', arguments, f"</{DSML}{self.invoke}>\n")


class DsmlScanner:
    """Finds DSML tags in a reply's text as it streams, holding back text that may begin a tag."""

    gap = GAP
    holds_arguments = False

    def __init__(self, tools: Schemas) -> None:
        self._tools = tools
        self._found: list[Tag | str] = []
        self._unfinished = ""  # a possible start of a tag
        self._parameters: Container[str] | None = None  # those declared for the open call, if one is open
        self._in_value = False
        self._plain_closer: str | None = None  # of a value whose opener had no marker
        # Only white space has followed the markup of a block, so a tag needs no marker to be one.
        self._expects_tag = False
        # An opener that only the next tag can explain, and the white space since.
        self._doubtful: re.Match[str] | None = None
        self._space = ""

    @property
    def held(self) -> str:
        return (self._doubtful[0] if self._doubtful else "") + self._space + self._unfinished

    @property
    def is_idle(self) -> bool:
        return not (self._unfinished or self._expects_tag or self._doubtful)

    def feed(self, text: str) -> list[Tag | str]:
        first, *starts = (self._unfinished + text).split("<")
        self._unfinished = ""
        self._text(first)
        for index, rest in enumerate(starts, 1):
            if index == len(starts) and self._may_become_tag(f"<{rest}"):
                self._unfinished = f"<{rest}"
            else:
                self._read(f"<{rest}")
        found, self._found = self._found, []
        return found

    def finish(self) -> list[Tag | str]:
        text, self._unfinished = self._unfinished, ""
        if text.startswith(f"<{_MARKER}"):
            self._resolve(None)
            self._found.append(Tag("cut_off", text))
        elif not (self._expects_tag and text in ("<", "</")):
            self._read(text)
        if self._doubtful:
            self._found.append(Tag("cut_off", self.held))
        found, self._found, self._doubtful, self._space = self._found, [], None, ""
        return found

    def _may_be_tag(self, text: str) -> bool:
        if self._expects_tag or text.startswith((f"<{_MARKER}", f"</{_MARKER}")):
            return True
        closer = self._plain_closer
        return closer is not None and closer.startswith(text[: len(closer)])

    def _may_become_tag(self, text: str) -> bool:
        if text in ("<", "</"):
            return True
        unfinished = _UNFINISHED_CLOSER if text.startswith("</") else _UNFINISHED_OPENER
        return len(text) < MAX_TAG_CHARS and self._may_be_tag(text) and bool(unfinished.fullmatch(text))

    def _read(self, text: str) -> None:
        """Read the text from one `<` up to the next."""
        is_closer = text.startswith("</")
        found = self._may_be_tag(text) and (_CLOSER if is_closer else _OPENER).match(text, 0, MAX_TAG_CHARS)
        if not found:
            self._text(text)
            return
        if tags := self._closer(found) if is_closer else self._opener(found):
            for tag in tags:
                self._add(tag)
        elif self._may_open_something(found):
            self._resolve(None)
            self._doubtful = found
        else:
            self._text(found[0])
        self._text(text[found.end() :])

    def _closer(self, found: re.Match[str]) -> list[Tag]:
        kind = _CLOSERS.get(found["word"], "other_close")
        if found["marker"]:
            return [Tag(kind, found[0])]
        if found[0] == self._plain_closer:
            return [Tag("parameter_close", found[0])]
        is_ours = self._expects_tag and (kind != "other_close" or self._parameters is not None)
        return [Tag(kind, found[0], repair="misspelt_tag")] if is_ours else []

    def _opener(self, found: re.Match[str]) -> list[Tag]:
        text, word, attributes = found[0], found["word"], found["attributes"]
        name, flag = _attribute(_NAME, attributes), (_attribute(_STRING_FLAG, attributes) or "").lower()
        is_exact = bool(found["marker"]) and (name is None or f'name="{name}"' in attributes)
        repair: Repair | None = None if is_exact else "misspelt_tag"
        if word in _BLOCKS and found["marker"]:
            return [Tag("block_open", text)]
        if found["marker"] and not word and attributes.startswith("/"):  # the slash is out of place
            return [Tag(_CLOSERS.get(attributes.strip("/ "), "other_close"), text, repair="misspelt_tag")]
        if found["marker"] and word == "parameter" and self._in_value and not attributes.strip():
            return [Tag("parameter_close", text, repair="misspelt_tag")]
        if word == "invoke" and name:
            if _hides_a_value(attributes, declared_parameters(self._tools.get(name, {}))):
                return [Tag("unreadable", text)]
            opener = Tag("call_open", text, name, repair=repair)
            return [opener, Tag("call_close", "")] if attributes.endswith("/") else [opener]

        in_call = self._parameters is not None or self._doubtful is not None
        is_string = {"true": True, "false": False}.get(flag)
        if word == "parameter" and name is not None and (in_call or name not in self._tools):
            repair = repair or ("missing_string_flag" if is_string is None else None)
        else:
            name, repair = word if name is None else name, "misspelt_tag"
            if name not in (self._parameters or ()) or (self._in_value and not found["marker"]):
                return []
        if _hides_a_value(attributes, ("value",)):
            return [Tag("unreadable", text)]
        return [Tag("parameter_open", text, name, is_string, repair)]

    def _may_open_something(self, found: re.Match[str]) -> bool:
        is_marked_opener = found.re is _OPENER and bool(found["marker"]) and not self._in_value
        return is_marked_opener and (not found["attributes"].strip() or self._tool_named(found) is not None)

    def _tool_named(self, opener: re.Match[str]) -> str | None:
        name = _attribute(_NAME, opener["attributes"]) or opener["word"]
        return name if name in self._tools else None

    def _resolve(self, following: TagKind | None) -> None:
        """A doubtful opener opens the block if a call follows it, and a call if that call's parts do."""
        opener, space = self._doubtful, self._space
        self._doubtful, self._space = None, ""
        if opener is None:
            return
        tool = self._tool_named(opener)
        if following == "call_open" and not opener["attributes"].strip():
            self._add(Tag("block_open", opener[0], repair="misspelt_tag"))
        elif following in ("parameter_open", "call_close") and tool:
            self._add(Tag("call_open", opener[0], tool, repair="misspelt_tag"))
        else:
            self._text(opener[0])
        self._text(space)

    def _add(self, tag: Tag) -> None:
        self._resolve(tag.kind)
        self._found.append(tag)
        if tag.kind == "parameter_open":
            self._in_value, self._expects_tag = self._parameters is not None, False
            plain = _OPENER.match(tag.text)
            self._plain_closer = f"</{plain['word']}>" if plain and not plain["marker"] else None
        elif not (self._in_value and tag.kind.endswith("_open")):  # in a value, those are data
            self._in_value, self._plain_closer, self._expects_tag = False, None, tag.kind != "block_close"
            if tag.kind == "call_open":
                self._parameters = declared_parameters(self._tools.get(tag.name, {}))
            elif tag.kind not in ("parameter_close", "other_close"):
                self._parameters = None

    def _text(self, text: str) -> None:
        if not text:
            return
        if self._doubtful and text.isspace() and len(self._space) + len(text) < MAX_TAG_CHARS:
            self._space += text
            return
        self._resolve(None)
        self._expects_tag &= text.isspace()
        self._found.append(text)


def _attribute(pattern: re.Pattern[str], attributes: str) -> str | None:
    found = pattern.search(attributes)
    return found[found.lastindex or 0] if found else None


def _hides_a_value(attributes: str, keys: Container[str]) -> bool:
    """Whether a tag has an attribute of these, or has lost its `>` and run on to one in the value."""
    given = {found["key"] for found in _ATTRIBUTE.finditer(attributes)} - {"name", "string"}
    return any(key in keys for key in given) or bool(_ATTRIBUTE.sub("", attributes).strip(" \t/,"))
