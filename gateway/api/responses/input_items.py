"""The items of a Responses request's `input`, as turns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.admission.decoding import JsonBytes
from gateway.api.responses.ids import item_address
from gateway.api.responses.options import RefersToStored
from gateway.api.responses.reasoning import from_encrypted_content
from gateway.api.responses.tools import TOOL_SEARCH, ToolList, search_result
from gateway.conversation.images import ImageReader, ReadAttachment
from gateway.conversation.parts import (
    NULL,
    ContentPart,
    instruction,
    join_parts,
    output_text,
    read_arguments,
    read_text,
)
from gateway.conversation.turns import Assistant, LoadedTools, System, ToolCall, ToolResult, Turn, User
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import InvalidRequest

COMPACTED = "[earlier conversation omitted: another server compacted it, and encrypted the summary]"

# The last four are tools of OpenAI's models that the client ran, in a history begun elsewhere.
CALLS = frozenset(
    f"{kind}_call"
    for kind in ("function", "custom_tool", TOOL_SEARCH, "apply_patch", "computer", "local_shell", "shell")
)
RESULTS = frozenset(f"{call}_output" for call in CALLS - {"tool_search_call"})
# These change the setup too. See `setup_items.py`.
SETUP_ITEMS = frozenset({"additional_tools", "tool_search_output", "configuration_update"})
# What OpenAI's servers did on their own.
IGNORED = frozenset(
    {
        "clock_call",
        "clock_call_output",
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_call",
        "mcp_list_tools",
        "program",
        "program_output",
        "reasoning_deadline",
        "video_metadata_call",
        "video_metadata_call_output",
        "video_read_call",
        "video_read_call_output",
        "web_search_call",
    }
)
_READ = CALLS | RESULTS | SETUP_ITEMS | {None, "message", "agent_message", "reasoning"}


class ItemType(Struct, gc=False):
    type: str | None = None


class Item(ItemType, gc=False):
    """One element of a Responses request's `input`, such as a message, a call or a call's output."""

    id: Raw = NULL
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart | str] | None = None
    summary: str | list[ContentPart | str] | None = None
    encrypted_content: Raw = NULL  # decoded only if there is no `content`
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Raw = NULL
    input: str | None = None
    output: str | list[ContentPart | str] | dict[str, Raw] | None = None
    execution: str | None = None
    tools: Raw = NULL
    action: Raw = NULL
    actions: Raw = NULL
    operation: Raw = NULL
    current_time: str | None = None

    def is_reference(self) -> bool:
        """Whether it stands for an item of a stored response, as reasoning does that has only its id."""
        if self.type == "reasoning":
            has_text = self.content or self.summary or self.encrypted_content != NULL
            return not has_text and item_address(read_text(self.id)) is not None
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id != NULL)


class _ShellOutput(Struct):
    output: Raw = NULL


decode_type = msgspec.json.Decoder(ItemType).decode
_decode_item = msgspec.json.Decoder(Item).decode
_decode_shell_output = msgspec.json.Decoder(_ShellOutput).decode


def decode_item(json: JsonBytes) -> Item:
    try:
        item = _decode_item(json)
    except msgspec.ValidationError:
        if (kind := decode_type(json).type) in _READ:
            raise
        return Item(kind)  # another type may use the same keys for other things
    if item.type == "shell_call_output":  # a list of objects, which are no content parts
        item.output = read_text(_decode_shell_output(json).output)
    return item


@dataclass(slots=True)
class AssistantItems:
    """A reasoning item, and the assistant's messages and calls after it, which make one turn."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, item: Item, unknown: UnknownTypes, attach: ReadAttachment) -> None:
        if item.type == "reasoning":
            self.reasoning.append(_reasoning(item, unknown, attach))
        elif item.type in CALLS:
            self.calls.append(_call(item))
        else:
            self.texts.append(join_parts(item.content, unknown, attach=attach))

    def turn(self) -> Assistant:
        return Assistant(
            "\n\n".join(filter(None, self.texts)), "\n".join(filter(None, self.reasoning)), tuple(self.calls)
        )


def read_turns(
    items: Iterable[tuple[int, Item]], unknown: UnknownTypes, images: ImageReader, leading: int
) -> Iterator[tuple[int, Turn]]:
    """The first `leading` items only add to the setup."""
    group, origin = None, 0
    for index, item in items:
        kind = item.type
        is_reply = item.role == "assistant" and kind in (None, "message")
        if is_reply or kind == "reasoning" or (kind in CALLS and item.execution != "server"):
            if group and kind == "reasoning" and (group.texts or group.calls):
                yield origin, group.turn()
                group = None
            if group is None:
                group, origin = AssistantItems(), index
            group.add(item, unknown, images.omit)
        elif index >= leading:
            for turn in _input_turns(item, index, unknown, images.show):
                if group:
                    yield origin, group.turn()
                    group = None
                yield index, turn
    if group:
        yield origin, group.turn()


def _reasoning(item: Item, unknown: UnknownTypes, attach: ReadAttachment) -> str:
    if item.content:
        return join_parts(item.content, unknown, "\n", attach=attach)
    if item.is_reference():
        raise RefersToStored
    text = from_encrypted_content(read_text(item.encrypted_content))
    return text or join_parts(item.summary, unknown, "\n", attach=attach)


def _call(item: Item) -> ToolCall:
    call_id = item.call_id or ""
    if item.type == "function_call":
        return ToolCall(call_id, item.name or "", read_arguments(item.arguments), item.namespace)
    if item.type == "custom_tool_call":
        return ToolCall(call_id, item.name or "", {"input": item.input or ""}, item.namespace)
    given = (each for each in (item.arguments, item.action, item.actions, item.operation) if each != NULL)
    return ToolCall(call_id, (item.type or "").removesuffix("_call"), read_arguments(next(given, NULL)))


def _input_turns(item: Item, index: int, unknown: UnknownTypes, attach: ReadAttachment) -> tuple[Turn, ...]:
    """The turns of an item that is not the assistant's."""
    if item.type in RESULTS:
        return (ToolResult(item.call_id or "", output_text(item.output, unknown, attach)),)
    match item.type:
        case None | "item_reference" if item.is_reference():
            raise RefersToStored
        case None | "message":
            if item.role is None:
                raise InvalidRequest(f"input[{index}].role: a message needs a role")
            text = join_parts(item.content, unknown, attach=attach)
            return (User(text),) if item.role == "user" else instruction(item.role, text)
        case "agent_message":  # Codex's task for a subagent, or that agent's answer
            return (User(join_parts(item.content, unknown, attach=attach)),)
        case "additional_tools" | "tool_search_output" if item.execution != "server":
            found = ToolList(unknown)
            found.add(item.tools, f"input[{index}].tools")
            loaded = LoadedTools(tuple((tool.namespace, tool.name) for tool in found.tools))
            if item.type == "additional_tools":
                return (loaded,)
            return ToolResult(item.call_id or "", search_result(found.tools)), loaded
        case "compaction":
            return (User(COMPACTED),)
        case "current_time_reminder":
            return (System(f"The current time is {item.current_time}.", inline=True),)
        case "compaction_trigger":
            raise InvalidRequest(f"input[{index}]: compaction_trigger is not supported; ask for a summary")
        case kind if kind not in IGNORED and kind not in _READ:
            unknown.note(kind)
    return ()
