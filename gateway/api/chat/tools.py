"""The tools of a Chat Completions request. Some clients send them in the shapes of the other two APIs."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.admission.decoding import decode
from gateway.conversation.parts import NULL, Function, choose_tools, read_object
from gateway.conversation.turns import Tool
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import InvalidRequest


class ChatTool(Function, kw_only=True):
    type: str = "function"
    function: Function | None = None
    custom: Function | None = None
    input_schema: Raw = NULL

    def read(self, where: str) -> Tool | None:
        if self.function:
            return self.function.tool(f"{where}.function")
        if self.custom:
            return self.custom.tool(f"{where}.custom", custom=True)
        if (schema := read_object(self.input_schema, f"{where}.input_schema")) is not None:
            return replace(self.tool(where), parameters=schema)
        if self.type not in ("function", "custom"):
            return None
        # A client that sends this shape reads only calls of functions.
        return replace(self.tool(where, custom=self.type == "custom"), custom=False)


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools", "auto", "none", "required", "any", "tool"] = (
        "function"
    )
    name: str = ""
    function: Function | None = None
    custom: Function | None = None
    allowed_tools: AllowedTools | None = None

    def apply(self, tools: tuple[Tool, ...]) -> tuple[tuple[Tool, ...], bool]:
        if allowed := self.allowed_tools:
            return choose_tools(tools, allowed.mode, list(filter(None, map(_name, allowed.tools))))
        if self.type in ("auto", "none", "required", "any"):
            return choose_tools(tools, "required" if self.type == "any" else self.type)
        if not (name := _name(self)):
            raise InvalidRequest("tool_choice: needs a `function` with a `name`")
        return choose_tools(tools, "required", [name])


def _name(entry: ChatTool | ToolChoice) -> str:
    return (entry.function or entry.custom or entry).name


_decode_tools = msgspec.json.Decoder(list[ChatTool] | None).decode


def read_tools(json: Raw, unknown: UnknownTypes) -> tuple[Tool, ...]:
    tools = []
    entries: list[ChatTool] | None = decode(_decode_tools, json, "tools")
    for index, entry in enumerate(entries or ()):
        if tool := entry.read(f"tools[{index}]"):
            tools.append(tool)
        else:
            unknown.note(entry.type)
    return tuple(tools)
