"""The calls of GLM 4.5 and later. A value has no type. From 4.7 on there are no line breaks.

<tool_call>write
<arg_key>path</arg_key>
<arg_value>a.txt</arg_value>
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

_KEY = (*literal("<arg_key>"), r"([^<>\n]{1,256}+)", *literal("</arg_key>"))
_PARAMETER = (*_KEY, SPACE, *literal("<arg_value>"))

# A sentence that mentions `<tool_call>` makes no call, so a name does not begin with punctuation.
_NAME = rf"(?=[\w$@]){NAME}"
_TEXT = PatternSet(
    *(
        Pattern("call_open", (*literal(OPEN), r"\n?", _NAME), (SPACE, *after))
        for after in (literal("<arg_key>"), literal(CLOSE), [r"\{"])
    ),
    is_plain=True,
)
_CALLING = PatternSet(
    Pattern("parameter_open", _PARAMETER),
    Pattern("call_close", literal(CLOSE)),
    Pattern("unreadable", literal("<arg_")),
)
# Values are not escaped, so a closer counts only if the call goes on after it.
_VALUE = PatternSet(
    *(
        Pattern("parameter_close", literal("</arg_value>"), (SPACE, *after))
        for after in (literal("<arg_"), literal(CLOSE), literal(OPEN), [END_OF_REPLY])
    ),
    # The model has left the closer out.
    Pattern("missing_closer", [r"\n?"], _PARAMETER),
    Pattern("missing_closer", [r"\n?"], (*literal(CLOSE), SPACE, END_OF_REPLY)),
    Pattern("missing_closer", [r"\n?"], (*literal(CLOSE), SPACE, *literal(OPEN))),
    is_plain=True,
)


class GlmFormat:
    name = "glm"
    markers: tuple[str, ...] = (OPEN, CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    gap = "\n"

    def scanner(self, tools: Schemas) -> "GlmScanner":
        return GlmScanner(tools)

    def grammar(
        self, tools: Sequence[tuple[str, JsonObject | None]], *, parallel: bool, in_block: bool
    ) -> list[JsonObject]:
        return [grammar.one_or_more([_call(*tool) for tool in tools], at_most_one=not parallel)]


def _call(name: str, schema: JsonObject | None) -> JsonObject:
    if schema is None:
        any_arguments = grammar.sequence(grammar.literal("<arg_key>"), grammar.text_without(CLOSE))
        arguments = grammar.sequence(grammar.optional(grammar.literal("\n")), grammar.optional(any_arguments))
    else:
        arguments = grammar.json_value(schema, "glm_xml", ARGUMENT_SPACES)
    # GLM 4.5 writes a line break between two calls, and 4.7 writes none.
    return grammar.tag(OPEN + name, arguments, CLOSE) | {"end": [CLOSE, f"{CLOSE}\n"]}


class GlmScanner(PatternScanner):
    def __init__(self, tools: Schemas) -> None:
        super().__init__(tools, _TEXT)

    def _on_pattern(self, kind: str, text: str, name: str) -> None:
        match kind:
            case "call_open":
                self._items += Tag("block_open", OPEN), Tag("call_open", text.removeprefix(OPEN), name)
                self._state = _CALLING
            case "parameter_open":
                self._items.append(Tag("parameter_open", text, name, None))
                self._state = _VALUE
            case "parameter_close":
                self._items.append(Tag("parameter_close", text))
                self._state = _CALLING
            case "missing_closer":
                self._items.append(Tag("parameter_close", text, repair="missing_closer"))
                self._state = _CALLING
            case "unreadable":
                self._items.append(Tag("unreadable", text))
            case "call_close":
                self._items += Tag("call_close", ""), Tag("block_close", text)
                self._state = _TEXT
