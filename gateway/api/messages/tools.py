"""The tools of a Messages request."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.admission.decoding import decode
from gateway.conversation.parts import NULL, read_object
from gateway.conversation.turns import Tool
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import InvalidRequest, excerpt

# Anthropic's servers run these. The model is not shown them.
TOOL_SEARCHES = frozenset({"tool_search_tool_bm25", "tool_search_tool_regex"})
HOSTED = TOOL_SEARCHES | {"advisor", "code_execution", "mcp_toolset", "web_fetch", "web_search"}
# The client runs these, but only Claude has learnt how to work a screen with them.
REFUSED = frozenset({"browser_toolset", "computer", "computer_toolset"})


def _tool(description: str, required: list[str], **properties: dict[str, Any]) -> Tool:
    return Tool("", description, {"type": "object", "properties": properties, "required": required})


def _string(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _commands(*names: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(names)}


_FILE_PARAMETERS = {
    "path": _string("The file or folder."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "description": "view: first and last line.",
    },
    "file_text": _string("create: the file's whole text."),
    "old_str": _string("str_replace: the text to replace, which must occur exactly once."),
    "new_str": _string("str_replace: the text to put in its place."),
    "insert_line": {"type": "integer", "description": "insert: the line to insert after; 0 is the top."},
    "insert_text": _string("insert: the text."),
}
# The client runs these too. It sends no schema, because Claude knows them by heart.
BUILT_IN = {
    "bash": _tool(
        "Run a command in a bash shell, which keeps its state between calls.",
        [],
        command=_string("The command."),
        restart={"type": "boolean", "description": "Start a new shell, and run no command."},
    ),
    "text_editor": _tool(
        "View, create and edit text files.",
        ["command", "path"],
        command=_commands("view", "create", "str_replace", "insert"),
        **_FILE_PARAMETERS,
    ),
    "memory": _tool(
        "Read and write notes that outlast this conversation, in files under /memories. Look there first.",
        ["command"],
        command=_commands("view", "create", "str_replace", "insert", "delete", "rename"),
        **_FILE_PARAMETERS,
        old_path=_string("rename: the present path."),
        new_path=_string("rename: the new path."),
    ),
    "wait": _tool(
        "Wait until a call that is still running has a result.",
        [],
        timeout_seconds={"type": "integer", "description": "The longest to wait."},
    ),
}


class MessagesTool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Raw = NULL
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def family(self) -> str:
        """Its type, less the date of its version."""
        return re.sub(r"_\d{8}$", "", self.type) if self.type else "custom"


_decode_tools = msgspec.json.Decoder(list[MessagesTool] | None).decode


def decode_tools(json: Raw) -> list[MessagesTool]:
    return decode(_decode_tools, json, "tools") or []


def read_tools(json: Raw, unknown: UnknownTypes) -> tuple[Tool, ...]:
    tools, entries = [], decode_tools(json)
    # Tools that wait for a hosted search would never be loaded.
    may_defer = not any(entry.family in TOOL_SEARCHES for entry in entries)
    for index, entry in enumerate(entries):
        schema, family = read_object(entry.input_schema, f"tools[{index}].input_schema"), entry.family
        if schema is not None or family == "custom":
            tool = Tool(entry.name, entry.description or "", schema or {})
        elif family in BUILT_IN:
            tool = replace(BUILT_IN[family], name=entry.name)
        elif family in REFUSED:
            raise InvalidRequest(
                f"tools[{index}].type: {excerpt(entry.type)} is not supported; give it an `input_schema`"
            )
        else:
            if family not in HOSTED:
                unknown.note(entry.type or "")
            continue
        if not entry.name:
            raise InvalidRequest(f"tools[{index}].name: a tool needs a name")
        tools.append(
            replace(tool, strict=bool(entry.strict), deferred=may_defer and bool(entry.defer_loading))
        )
    return tuple(tools)
