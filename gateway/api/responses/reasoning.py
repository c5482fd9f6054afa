"""The three forms of a reasoning item's text: `content`, `summary` and `encrypted_content`.

Clients differ in which one they send back. Each holds the whole text, so any of them restores the prompt.
"""

from base64 import b64decode, b64encode
from typing import NamedTuple

from gateway.json_types import JsonObject

# The text is only encoded. The same item shows it in the clear, and a secret would tie it to one gateway.
_PREFIX = "forebay1."


class ReasoningForms(NamedTuple):
    """The forms that a reply's reasoning takes beside `content`."""

    summary: bool = False
    encrypted: bool = False


def summary_part(text: str) -> JsonObject:
    return {"type": "summary_text", "text": text}


def to_encrypted_content(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def from_encrypted_content(encoded: str | None) -> str:
    """Empty for another server's, which cannot be read."""
    if not (encoded and encoded.startswith(_PREFIX)):
        return ""
    try:
        return b64decode(encoded[len(_PREFIX) :], validate=True).decode()
    except ValueError:
        return ""
