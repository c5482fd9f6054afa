"""The items of a Responses request that change its setup: its tools, effort or reply format."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct

from gateway.admission.decoding import decode
from gateway.api.responses.input_items import SETUP_ITEMS, decode_item, decode_type
from gateway.api.responses.tools import ToolList
from gateway.conversation.parts import NULL
from gateway.conversation.request import AskedEffort, ReasoningOptions, SetupItem
from gateway.conversation.turns import Tool
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import UnsupportedField

UPDATE = "configuration_update"


class Format(Struct):
    type: str = "text"
    schema: Raw = NULL
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: Format | None = None


class Update(Struct):
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tools: Raw = NULL


_decode_update = msgspec.json.Decoder(Update).decode


def find_setup_items(items: list[Raw], first_position: int = 0) -> list[SetupItem]:
    """Decodes only each item's type."""
    found = []
    for position, item in enumerate(items, first_position):
        try:
            kind = decode_type(item).type
        except (msgspec.MsgspecError, ValueError, RecursionError):
            continue  # reported in its turn, when the items are read
        if kind in SETUP_ITEMS:
            found.append(SetupItem(position, kind, bytes(item)))
    return found


def leading_count(items: Sequence[SetupItem]) -> int:
    """How many of them open the history. Their tools count as if they stood in `tools`."""
    for count, item in enumerate(items):
        if item.position != count or item.kind == "tool_search_output":
            return count
    return len(items)


def declared_tools(tools: Raw, items: Sequence[SetupItem], unknown: UnknownTypes) -> tuple[Tool, ...]:
    """Later tools are deferred, so that a dialect which can will list them where they were declared."""
    declared, leading = ToolList(unknown), leading_count(items)
    declared.add(tools, "tools")
    for position, kind, json in items:
        if kind != UPDATE:
            item = decode(decode_item, json, f"input[{position}]")
            is_loaded_later = position >= leading and item.execution != "server"
            declared.add(item.tools, f"input[{position}].tools", deferred=is_loaded_later)
    return tuple(declared.tools)


def latest_update(items: Sequence[SetupItem]) -> tuple[AskedEffort | None, TextOptions | None]:
    effort, text = None, None
    for position, kind, json in items:
        if kind == UPDATE:
            update = decode(_decode_update, json, f"input[{position}]")
            if update.tools != NULL:
                raise UnsupportedField(f"input[{position}].tools", f"use `tools` in place of a {UPDATE}")
            effort = (update.reasoning.effort if update.reasoning else None) or effort
            text = update.text or text
    return effort, text
