"""The ids of a response and of its items. An item's id says which response holds it, and where."""

import re

NAME_CHARS = 24  # random hex digits. With them a call's id stays within the 40 characters that OpenAI takes
_RESPONSE_ID = re.compile(rf"resp_([0-9a-f]{{{NAME_CHARS}}})")
_ITEM_ID = re.compile(rf"[a-z]{{2,8}}_([0-9a-f]{{{NAME_CHARS}}})_([0-9]{{1,7}})")


def new_name(wire_id: str) -> str:
    return wire_id[:NAME_CHARS]


def response_name(id: str) -> str | None:
    """None for an id that this gateway cannot have made."""
    match = _RESPONSE_ID.fullmatch(id)
    return match[1] if match else None


def item_address(id: str) -> tuple[str, int] | None:
    """The name of the item's response, and the item's index in that response's output."""
    match = _ITEM_ID.fullmatch(id)
    return (match[1], int(match[2])) if match else None
