"""The tools of a Responses request, which stand in `tools` and among the items."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.admission.decoding import decode
from gateway.conversation.parts import Function
from gateway.conversation.turns import Tool, ToolName
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import InvalidRequest, excerpt

TOOL_SEARCH = "tool_search"
MAX_NAMESPACE_CHARS = 2_000_000
# OpenAI's servers run these. The model is not shown them.
HOSTED = frozenset(
    {
        "clock",
        "code_interpreter",
        "file_search",
        "image_generation",
        "mcp",
        "programmatic_tool_calling",
        "video_read",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        TOOL_SEARCH,  # unless the client runs it
    }
)
# The client runs these, and expects items that only OpenAI's models write.
REFUSED = frozenset({"apply_patch", "computer", "computer_use_preview", "local_shell", "shell"})


class MemberTool(Function, kw_only=True):
    type: str = "function"
    execution: str | None = None


class ResponsesTool(MemberTool, kw_only=True):
    tools: tuple[MemberTool, ...] = ()  # of a namespace


_decode_tools = msgspec.json.Decoder(list[ResponsesTool] | None).decode


class ToolList:
    """Gathers a request's tools from the lists that declare them, in order."""

    def __init__(self, unknown: UnknownTypes) -> None:
        self.tools: list[Tool] = []
        self._positions: dict[ToolName, int] = {}
        self._unknown = unknown
        self._repeated_chars = 0

    def add(self, json: Raw, where: str, *, deferred: bool = False) -> None:
        """A tool of an earlier list is declared anew in its old place."""
        earlier = len(self.tools)
        for tool in self._read(json, where):
            position = self._positions.setdefault((tool.namespace, tool.name), len(self.tools))
            if position < earlier:
                self.tools[position] = replace(tool, deferred=self.tools[position].deferred)
            else:
                self.tools.append(replace(tool, deferred=True) if deferred else tool)

    def _read(self, json: Raw, where: str) -> Iterator[Tool]:
        entries: list[ResponsesTool] | None = decode(_decode_tools, json, where)
        for index, entry in enumerate(entries or ()):
            if entry.type != "namespace":
                if tool := self._tool(entry, f"{where}[{index}]"):
                    yield tool
                continue
            # The prompt repeats a namespace's name and description for each of its tools.
            self._repeated_chars += (len(entry.name) + len(entry.description or "")) * len(entry.tools)
            if self._repeated_chars > MAX_NAMESPACE_CHARS:
                raise InvalidRequest(
                    f"{where}[{index}]: the names and descriptions of namespaces, once for each tool, "
                    f"pass {MAX_NAMESPACE_CHARS} characters"
                )
            for position, member in enumerate(entry.tools):
                if tool := self._tool(member, f"{where}[{index}].tools[{position}]"):
                    yield replace(tool, namespace=entry.name, namespace_description=entry.description or "")

    def _tool(self, entry: MemberTool, where: str) -> Tool | None:
        if entry.type in ("function", "custom"):
            return entry.tool(where, custom=entry.type == "custom")
        if entry.type == TOOL_SEARCH and entry.execution == "client":
            return replace(replace(entry, name=TOOL_SEARCH).tool(where), finds_tools=True)
        if entry.type in REFUSED:
            raise InvalidRequest(f"{where}.type: {excerpt(entry.type)} is not supported; declare a function")
        if entry.type not in HOSTED:
            self._unknown.note(entry.type)
        return None


def search_result(tools: Sequence[Tool]) -> str:
    """The tools that a search has found, as DeepSeek's own API shows them to the model."""
    listed = []
    for tool in tools:
        entry: dict[str, object] = {
            "type": "function",
            "name": tool.name,
            "description": tool.description or None,
            "parameters": tool.parameters,
            "strict": tool.strict or None,
        }
        if tool.namespace:
            entry["namespace"] = {"name": tool.namespace, "description": tool.namespace_description}
        listed.append(entry)
    return msgspec.json.encode(listed).decode()
