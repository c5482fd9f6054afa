"""The calls of Qwen3-Coder and Qwen 3.5. A value has a line break on each side, and no type.

<tool_call>
<function=write>
<parameter=path>
a.txt
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence

from gateway.formats import grammar
from gateway.formats.grammar import ARGUMENT_SPACES
from gateway.formats.scanning import (
    CLOSE,
    END_OF_REPLY,
    NAME,
    OPEN,
    SPACE,
    Pattern,
    PatternScanner,
    PatternSet,
    literal,
)
from gateway.json_types import JsonObject
from gateway.reply.tags import Schemas, Tag

_CALL, _CALL_END = (*literal("<function="), NAME, ">"), literal("</function>")
_PARAMETER = (*literal("<parameter="), r"([^<>\n]{1,256}+)", ">", r"\n?")

# A sentence that mentions `<tool_call>` opens no block.
_OPENER = Pattern("block_open", literal(OPEN), (SPACE, *literal("<function=")))
_CLOSER = Pattern("block_close", literal(CLOSE))
_TEXT = PatternSet(_OPENER, Pattern("call_open", _CALL), is_plain=True)
_BLOCK = PatternSet(
    _OPENER,
    Pattern("call_open", _CALL),
    _CLOSER,
    *(Pattern("unreadable", literal(start)) for start in ("<function=", "<parameter=")),
)
_CALLING = PatternSet(
    Pattern("parameter_open", _PARAMETER),
    Pattern("call_close", _CALL_END),
    _CLOSER,
    _OPENER,
    Pattern("call_open", _CALL),
)
# Values are not escaped, so a closer counts only if the call goes on after it.
_VALUE = PatternSet(
    *(
        Pattern("parameter_close", (r"\n?", *literal("</parameter>")), (SPACE, *after))
        for after in (_PARAMETER, _CALL_END, literal(CLOSE), literal(OPEN), [END_OF_REPLY])
    ),
    # The next opener is misspelt. Indented, the same two tags would be an XML file's.
    Pattern("parameter_close", literal("\n</parameter>"), literal("\n<parameter")),
    *(
        Pattern("misspelt_tag", (*literal("\n</param"), r"\w{0,32}+", ">"), (r"\n", *after))
        for after in (_PARAMETER[:-1], _CALL_END)
    ),
    Pattern("missing_closer", [r"\n"], (*_PARAMETER[:-1], r"\n")),
    Pattern("missing_closer", [r"\n"], (*_CALL_END, SPACE, *literal(CLOSE))),
    is_plain=True,
)


class Qwen3XmlFormat:
    name = "qwen3-xml"
    markers: tuple[str, ...] = (OPEN, CLOSE, "<function=")
    gap = "\n\n"

    def scanner(self, tools: Schemas) -> "Qwen3XmlScanner":
        return Qwen3XmlScanner(tools)

    def grammar(
        self, tools: Sequence[tuple[str, JsonObject | None]], *, parallel: bool, in_block: bool
    ) -> list[JsonObject]:
        return [
            grammar.one_or_more([_call(*tool) for tool in tools], separator="\n", at_most_one=not parallel)
        ]


def _call(name: str, schema: JsonObject | None) -> JsonObject:
    if schema is None:
        arguments = grammar.text_without("</function>", CLOSE)
    else:
        arguments = grammar.json_value(schema, "qwen_xml", ARGUMENT_SPACES)
    return grammar.tag(f"{OPEN}\n<function={name}>\n", arguments, f"</function>\n{CLOSE}")


class Qwen3XmlScanner(PatternScanner):
    """Finds the tags of Qwen3's XML calls in a reply as it streams."""

    def __init__(self, tools: Schemas) -> None:
        super().__init__(tools, _TEXT)

    def _on_pattern(self, kind: str, text: str, name: str) -> None:
        item: Tag | str
        match kind:
            case "call_open" if self._state is _TEXT and name not in self._tools:
                item = text
            case "call_open" | "parameter_close":
                item, self._state = Tag(kind, text, name), _CALLING
            case "missing_closer" | "misspelt_tag":
                item, self._state = Tag("parameter_close", text, repair=kind), _CALLING
            case "parameter_open":
                item, self._state = Tag(kind, text, name), _VALUE
            case "block_open" | "call_close":
                item, self._state = Tag(kind, text), _BLOCK
            case "block_close":
                item, self._state = Tag(kind, text), _TEXT
            case _:
                item = Tag("unreadable", text)
        self._items.append(item)
