"""The calls of Hermes, Qwen 2.5 and Qwen 3: a JSON object, or a list of them.

<tool_call>
{"name": "write", "arguments": {"path": "a.txt"}}
</tool_call>

Each argument becomes a parameter: a string is unescaped, so that it can stream, and any other value keeps
its JSON text. JSON that breaks is unreadable, because the value before the break may be cut short.
"""

import re
from collections.abc import Sequence

from gateway.formats import grammar
from gateway.formats.grammar import ARGUMENT_SPACES
from gateway.formats.scanning import CLOSE, NAME, OPEN, SPACE, Pattern, PatternScanner, PatternSet, literal
from gateway.json_types import JsonObject
from gateway.reply.arguments import from_python, type_of_json
from gateway.reply.marks import spell
from gateway.reply.schemas import allowed_types, declared_parameters
from gateway.reply.tags import Schemas, Tag

_HEX = "[0-9a-fA-F]"
_ESCAPES = (
    (r"\\", "u", "[dD]", "[89abAB]", _HEX, _HEX, r"\\", "u", "[dD]", "[c-fC-F]", _HEX, _HEX),
    (r"\\", "u", _HEX, _HEX, _HEX, _HEX),
    (r"\\", r'["\\/bfnrt]'),
)
_ESCAPE = re.compile("|".join(map("".join, _ESCAPES)))
_ESCAPED = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))

_OPEN = (*literal(OPEN), SPACE, r"\[?", SPACE)
_COLON, _COMMA, _BRACE = (SPACE, ":", SPACE), (SPACE, ",", SPACE), (SPACE, r"\}")
_NAME = (*literal('"name"'), *_COLON, '"', NAME, '"')
_ARGUMENTS_KEYS = (literal('"arguments"'), literal('"parameters"'))
_KEY = (SPACE, ",?", SPACE, '"', r'((?:[^"\\]|\\(?:.|\Z)){0,256}+)', '"', *_COLON)

# A sentence that mentions `<tool_call>` opens no block.
_OPENER = Pattern("block_open", _OPEN, (r"\{", SPACE, "[\"']"))
_TEXT = PatternSet(_OPENER, is_plain=True)
_BLOCK = PatternSet(
    Pattern("call_open", (r"\{", SPACE, *_NAME)),
    *(Pattern("name_last", (r"\{", SPACE), key) for key in _ARGUMENTS_KEYS),
    Pattern("punctuation", [r"[,\]}]"]),
    Pattern("block_close", literal(CLOSE)),
    Pattern("broken", [r"\{"]),
    _OPENER,
)
_NAME_LAST = PatternSet(Pattern("late_name", (",", SPACE, *_NAME, *_BRACE), (SPACE, *literal(CLOSE))))
_NAMED = PatternSet(
    *(Pattern("arguments", (*_COMMA, *key, *_COLON, r"\{")) for key in _ARGUMENTS_KEYS),
    *(Pattern("quoted_arguments", (*_COMMA, *key, *_COLON, '"')) for key in _ARGUMENTS_KEYS),
    Pattern("call_close", (*_COMMA, *_ARGUMENTS_KEYS[0], *_COLON, *literal("null"), *_BRACE)),
    Pattern("broken", _BRACE, (*_COMMA, '"')),
    Pattern("call_close", _BRACE),
)
_ARGUMENTS = PatternSet(
    Pattern("string", (*_KEY, '"')),
    Pattern("value", _KEY, [r'[^\s",}]']),
    Pattern("broken", (*_BRACE, *_BRACE), (*_COMMA, '"')),  # closed too early: more arguments follow
    Pattern("call_close", (SPACE, ",?", *_BRACE, *_BRACE)),
    Pattern("early_close", _BRACE, (SPACE, *literal(CLOSE))),  # the last brace is missing
)
_STRING = PatternSet(*(Pattern("escape", steps) for steps in _ESCAPES), Pattern("string_end", ['"']))
_QUOTED_ARGUMENTS = PatternSet(
    *(Pattern("escape", steps) for steps in _ESCAPES),
    Pattern("call_close", ('"', *_BRACE)),
    Pattern("broken", ['"']),
)
_VALUE = PatternSet(
    Pattern("deeper", [r"[\[{]"]), Pattern("value_end", [], ["[,}]"]), Pattern("broken", ['"'])
)
_NESTED = PatternSet(
    Pattern("deeper", [r"[\[{]"]), Pattern("shallower", [r"[\]}]"]), Pattern("nested_string", ['"'])
)
_NESTED_STRING = PatternSet(Pattern("nested_escape", (r"\\", ".")), Pattern("nested_string_end", ['"']))
_BROKEN = PatternSet(Pattern("broken", ["(?!)"]))  # to the end of the reply

_AFTER = {
    "block_open": _BLOCK,
    "block_close": _TEXT,
    "call_open": _NAMED,
    "name_last": _NAME_LAST,
    "arguments": _ARGUMENTS,
    "quoted_arguments": _QUOTED_ARGUMENTS,
    "call_close": _BLOCK,
    "early_close": _BLOCK,
    "string": _STRING,
    "string_end": _ARGUMENTS,
    "value": _VALUE,
    "value_end": _ARGUMENTS,
    "deeper": _NESTED,
    "nested_string": _NESTED_STRING,
    "nested_string_end": _NESTED,
    "broken": _BROKEN,
}


class HermesFormat:
    name = "hermes"
    markers: tuple[str, ...] = (OPEN, CLOSE)
    gap = "\n\n"

    def scanner(self, tools: Schemas) -> "HermesScanner":
        return HermesScanner(tools)

    def grammar(
        self, tools: Sequence[tuple[str, JsonObject | None]], *, parallel: bool, in_block: bool
    ) -> list[JsonObject]:
        return [
            grammar.one_or_more([_call(*tool) for tool in tools], separator="\n", at_most_one=not parallel)
        ]


def _call(name: str, schema: JsonObject | None) -> JsonObject:
    arguments = grammar.json_value(schema or {"type": "object"}, "json", ARGUMENT_SPACES)
    return grammar.tag(f'{OPEN}\n{{"name": "{name}", "arguments": ', arguments, f"}}\n{CLOSE}")


class HermesScanner(PatternScanner):
    """A JSON lexer for one shape of object. `_AFTER` gives the state that follows each pattern."""

    def __init__(self, tools: Schemas) -> None:
        super().__init__(tools, _TEXT)
        self._schema: JsonObject = {}  # of the open call's tool
        self._declared: JsonObject = {}
        self._in_parameter = False  # until the next key or the call's end shows that the value was whole
        self._depth = 0  # of brackets, inside a value
        self._value: list[str] = []  # one that is no string, until its end shows whether it is JSON
        self._nameless: list[str] = []  # arguments that came before their call's name

    @property
    def holds_arguments(self) -> bool:
        return self._state is _NAME_LAST

    def finish(self) -> list[Tag | str]:
        items = super().finish()
        return [*items, Tag("unreadable", "")] if self._state is _NAME_LAST else items

    def _on_text(self, text: str) -> None:
        if self._state is _NAME_LAST:
            self._nameless.append(text)
        elif self._state in (_VALUE, _NESTED, _NESTED_STRING):
            self._value.append(text)
        elif self._state in (_NAMED, _ARGUMENTS):
            self._on_pattern("broken", "", "")
        elif self._state is not _BROKEN:
            self._items.append(text)
            if self._state is _BLOCK and not text.isspace():  # the block's closer is missing
                self._state = _TEXT

    def _on_pattern(self, kind: str, text: str, name: str) -> None:
        self._state = _AFTER.get(kind, self._state)
        match kind:
            case "block_open" | "block_close":
                self._items.append(Tag(kind, text))
            case "call_open":
                self._items.append(Tag(kind, text, name))
                self._schema = self._tools.get(name, {})
                self._declared = declared_parameters(self._schema)
            case "broken":
                self._items.append(Tag("unreadable", text))
            case "late_name":
                arguments, self._nameless, self._state = "".join(self._nameless), [], _BLOCK
                self._scan(f'{{"name": "{name}", {arguments}}}', final=True)
            case "string" | "value":
                self._close_parameter()
                key = _ESCAPE.sub(lambda found: _unescape(found[0]), name)
                # Where the schema allows no string, `"3"` is the number. Elsewhere JSON's own type stands.
                types = allowed_types(self._declared.get(key), self._schema)
                is_string = None if types and "string" not in types else kind == "string"
                self._items.append(Tag("parameter_open", text, key, is_string))
                self._in_parameter = True
            case "call_close" | "early_close":
                self._close_parameter()
                self._items.append(
                    Tag("call_close", text, repair=None if kind == "call_close" else "missing_closer")
                )
            case "escape":
                self._items.append(_unescape(text))
            case "deeper" | "shallower":
                self._value.append(text)
                self._depth += 1 if kind == "deeper" else -1
                self._state = _NESTED if self._depth else _VALUE
            case "nested_string" | "nested_escape" | "nested_string_end":
                self._value.append(text)
            case "value_end":
                self._release_value()

    def _release_value(self) -> None:
        value, self._value = spell("".join(self._value)).strip(), []
        if type_of_json(value) or type_of_json(value := from_python(value)):
            self._items.append(value)
        else:
            self._on_pattern("broken", "", "")

    def _close_parameter(self) -> None:
        if self._in_parameter:
            self._items.append(Tag("parameter_close", ""))
        self._in_parameter = False


def _unescape(escape: str) -> str:
    """Half an emoji becomes U+FFFD."""
    return _ESCAPED.get(escape[1]) or bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")
