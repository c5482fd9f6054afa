"""Writes one call's parameters as a JSON object, piece by piece."""

import ast
import json
import re
from collections.abc import Callable
from io import StringIO
from itertools import accumulate
from json.encoder import encode_basestring
from typing import Any

import msgspec

from gateway.reply.schemas import allowed_types, declared_parameters, json_type
from gateway.reply.tags import Repair

# Only its end shows whether a value is JSON. Past this size it is taken for text, and streams.
MAX_HELD_CHARS = 1_048_576
MAX_SCALAR_CHARS = 64  # the same, for a value that is a string unless it is a number, a boolean or null
MAX_PYTHON_CHARS = 16_384  # of a value read as a Python literal, which is slow
MAX_DEPTH = 100  # clients' JSON readers stop at 128 levels or more
# The model sometimes puts all of a call's arguments inside one parameter of these names.
WRAPPERS = ("arguments", "input")
MAX_WRAPPINGS = 4

_STRING = frozenset({"string"})
_JSON_SPACE = " \t\r\n"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|([\[\]{}])')
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def type_of_json(text: str) -> str | None:
    """None unless every client can read it: NaN, 1e999, half an emoji and deep nesting do not count."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
    brackets = filter(None, _STRING_OR_BRACKET.findall(text))
    depth = max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)
    return json_type(value) if depth <= MAX_DEPTH else None


def from_python(text: str) -> str:
    """A Python literal as JSON, or "". Models learn them from templates that print with `str`."""
    try:
        return json.dumps(ast.literal_eval(text), ensure_ascii=False) if len(text) <= MAX_PYTHON_CHARS else ""
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError):
        return ""


class Arguments:
    """One call's arguments. After `close`, what was passed to `write` is one valid JSON object.

    A string is written as it comes. Any other value is held until its end shows whether it is JSON.
    """

    def __init__(
        self, schema: dict[str, Any], write: Callable[[str], None], note: Callable[[Repair], None]
    ) -> None:
        self.names: set[str] = set()  # of the parameters given so far
        self._schema, self._declared = schema, declared_parameters(schema)
        self._write, self._note = write, note
        self._separator = "{"
        self._name: str | None = None  # of the open value; None for a body in place of parameters
        self._types: frozenset[str] = frozenset()  # what the open value may be; empty for any JSON
        self._held: StringIO | None = None
        self._max_held = 0
        self._streaming = False  # inside a JSON string whose start is written
        self._newline = ""  # the value's last character, which the next tag may drop
        self._may_wrap = False  # then the open value's key is not written yet
        self._wrapper: tuple[str, str] | None = None  # such a value's name and JSON, until the call's end

    @property
    def passes_text(self) -> bool:
        """Whether text that does not end in a newline would only be escaped and written."""
        return self._streaming and not self._newline

    @property
    def has_every_parameter(self) -> bool:
        return bool(self._declared) and self._declared.keys() <= self.names

    def open_value(self, name: str, is_string: bool | None) -> None:
        self._write_wrapper()
        self._name, self._may_wrap = name, not self.names and self._is_wrapper(name)
        self.names.add(name)
        if is_string is None:
            self._types = allowed_types(self._declared.get(name), self._schema)
        else:
            self._types = _STRING if is_string else frozenset()
        is_scalar = "string" in self._types and not self._types & {"array", "object"}
        self._held = StringIO(newline="")
        self._max_held = MAX_SCALAR_CHARS if is_scalar and not self._may_wrap else MAX_HELD_CHARS
        if not self._may_wrap:
            self._write(self._key(name))
            if self._types == _STRING:
                self._stream_held(self._held)

    def open_body(self) -> None:
        """Text stands in place of the parameters."""
        self._held, self._max_held, self._may_wrap = StringIO(newline=""), MAX_HELD_CHARS, True

    def add(self, text: str) -> None:
        text = self._newline + text
        self._newline = "\n" if text.endswith("\n") else ""
        self._add(text.removesuffix("\n"))

    def holds_object(self) -> bool:
        return self._held is not None and type_of_json(self._held.getvalue()) == "object"

    def close_value(self, *, drop_newline: bool) -> None:
        if not drop_newline:
            self._add(self._newline)
        if self._held is None:
            self._write('"')
        elif self._name is None and self.holds_object():
            self._take_body(self._held.getvalue().strip(_JSON_SPACE))
        elif self._name is None or (value := self._as_json(self._held.getvalue())) is None:
            self._stream_held(self._held)
            self._write('"')
        elif self._may_wrap:
            self._wrapper = self._name, value
        else:
            self._write(value)
        self._held, self._streaming, self._newline = None, False, ""

    def close(self) -> None:
        if self._wrapper and (inner := self._unwrap(self._wrapper[1])):
            self._note("wrapped_arguments")
            self._write(inner)
            return
        self._write_wrapper()
        self._write("{}" if self._separator == "{" else "}")

    def cut_off(self) -> None:
        """The call will never be whole: give out the value that was held."""
        self._add(self._newline)
        if self._held is not None and not self._may_wrap:
            self._write(self._held.getvalue())

    def _add(self, text: str) -> None:
        if self._streaming:
            self._write(escape(text))
        elif self._held is not None:
            self._held.write(text)
            if self._held.tell() > self._max_held:
                self._stream_held(self._held)

    def _stream_held(self, held: StringIO) -> None:
        if "string" not in self._types:
            self._note("value_not_json")
        # A body that is no JSON object becomes the one string that a replayed broken call is rendered as.
        key = self._key(self._name or "arguments") if self._may_wrap else ""
        self._write(f'{key}"{escape(held.getvalue())}')
        self._held, self._streaming = None, True

    def _as_json(self, text: str) -> str | None:
        """None for a value that should be JSON and is not."""
        value = text.strip(_JSON_SPACE)
        found = type_of_json(value)
        if not found and self._types and "string" not in self._types:
            value = from_python(value)
            found = type_of_json(value)
        if "string" in self._types and found not in self._types - _STRING:
            return encode_basestring(text)
        return value if found else None

    def _take_body(self, body: str) -> None:
        self._note("json_body")
        members = _decode_members(body)
        self.names.update(members)
        if len(members) == 1 and self._is_wrapper(name := next(iter(members))):
            self._wrapper = name, str(members[name], "utf-8")
        elif members:
            self._write(body[:-1])  # `close` writes the last brace
            self._separator = ", "

    def _is_wrapper(self, name: str) -> bool:
        return name in WRAPPERS and name not in self._declared and bool(self._schema)

    def _unwrap(self, value: str) -> str | None:
        """The object inside a wrapper, if the tool declares all of its keys."""
        for _ in range(MAX_WRAPPINGS):
            if value.startswith('"'):
                value = msgspec.json.decode(value, type=str).strip(_JSON_SPACE)
            if type_of_json(value) != "object":
                return None
            members = _decode_members(value)
            if members.keys() <= self._declared.keys():
                return value
            if len(members) > 1 or not self._is_wrapper(name := next(iter(members))):
                return None
            value = str(members[name], "utf-8")
        return None

    def _write_wrapper(self) -> None:
        """It was an ordinary parameter after all."""
        if self._wrapper:
            (name, value), self._wrapper = self._wrapper, None
            self._write(self._key(name) + value)

    def _key(self, name: str) -> str:
        separator, self._separator = self._separator, ", "
        return f"{separator}{encode_basestring(name)}: "
