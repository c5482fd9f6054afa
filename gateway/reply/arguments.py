"""Writes one call's DSML parameters as a JSON object, piece by piece."""

import re
from collections.abc import Callable
from io import StringIO
from itertools import accumulate
from json.encoder import encode_basestring

import msgspec

from gateway.reply.tags import Tag

# Only its end shows whether a value is JSON. Past this size it is taken for text, and streams.
MAX_HELD_CHARS = 1_048_576
MAX_DEPTH = 100  # clients' JSON readers stop at 128 levels or more

_JSON_SPACE = " \t\r\n"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|([\[\]{}])')


def escape(text: str) -> str:
    return encode_basestring(text)[1:-1]


def is_json(text: str) -> bool:
    """Whether every client can read it: NaN, 1e999, half an emoji and deep nesting do not count."""
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    brackets = filter(None, _STRING_OR_BRACKET.findall(text))
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0) <= MAX_DEPTH


class Arguments:
    """After `close`, what was passed to `write` is one valid JSON object, whatever the model wrote."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.damaged = False
        self.in_value = False
        self._write = write
        self._names: set[str] = set()
        self._streaming = False  # inside a JSON string whose start is written
        self._newline = ""  # the value's last character, which the next tag may drop
        self._held: StringIO | None = None  # what may be JSON: a value, or a body in place of parameters

    @property
    def passes_text(self) -> bool:
        """Whether text that does not end in a newline would only be escaped and written."""
        return self._streaming and not self._newline

    def is_stray(self, text: str) -> bool:
        """Whether this text belongs to no value and to no JSON body."""
        if self.in_value or self._held is not None or self._streaming or text.isspace():
            return False
        return bool(self._names) or not text.lstrip().startswith("{")

    def text(self, text: str) -> None:
        if not self.in_value and self._held is None and not self._streaming:
            if not (text := text.lstrip()):
                return
            if self._names:
                self.damaged = True
                return
            self._held = StringIO(newline="")
        text = self._newline + text
        self._newline = "\n" if text.endswith("\n") else ""
        self._add(text.removesuffix("\n"))

    def open_value(self, tag: Tag) -> None:
        if not self.in_value and not self._streaming and self._held is not None:
            self._held, self._newline, self.damaged = None, "", True  # not a body after all
        self.close_value(tag)
        self.in_value = True
        if tag.name in self._names:
            self.damaged = True  # the first has been sent, so this one is skipped
        elif tag.is_string:
            self._write(self._key(tag.name) + '"')
            self._streaming = True
        else:
            self._write(self._key(tag.name))
            self._held = StringIO(newline="")

    def close_value(self, tag: Tag) -> None:
        """End the open value or body, if there is one, at this tag."""
        if self.in_value and tag.kind != "parameter_close":
            self.damaged = True
        if tag.kind not in ("parameter_open", "call_close"):
            self._add(self._newline)
        if self._held is not None:
            value = self._held.getvalue().strip(_JSON_SPACE)
            if self.in_value and is_json(value):
                self._write(value)
            elif value.startswith("{") and is_json(value):
                self._names.update(msgspec.json.decode(value))
                self._write(value[:-1] if self._names else "")  # `close` writes the last brace
            else:
                self._stream_held(self._held)
        if self._streaming:
            self._write('"')
        self.in_value = self._streaming = False
        self._held, self._newline = None, ""

    def close(self, tag: Tag) -> None:
        self.close_value(tag)
        self._write("}" if self._names else "{}")

    def cut_off(self) -> None:
        """The reply has ended inside the call: give out what was held."""
        self._add(self._newline)
        if self._held is not None:
            self._write(self._held.getvalue())

    def _add(self, text: str) -> None:
        if self._streaming:
            self._write(escape(text))
        elif self._held is not None:
            self._held.write(text)
            if self._held.tell() > MAX_HELD_CHARS:
                self._stream_held(self._held)

    def _stream_held(self, held: StringIO) -> None:
        # A body that is no JSON object becomes the one string that a replayed broken call is rendered as.
        key = "" if self.in_value else self._key("arguments")
        self._write(f'{key}"{escape(held.getvalue())}')
        self._held, self._streaming, self.damaged = None, True, True

    def _key(self, name: str) -> str:
        opening = ", " if self._names else "{"
        self._names.add(name)
        return f"{opening}{encode_basestring(name)}: "
