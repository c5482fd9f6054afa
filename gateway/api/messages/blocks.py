"""The messages of a Messages request and their blocks, as turns."""

from typing import Literal

from msgspec import Raw, Struct

from gateway.conversation.images import ImageReader, ReadAttachment
from gateway.conversation.parts import (
    ATTACHMENTS,
    IMAGES,
    NULL,
    output_text,
    read_arguments,
    read_text,
    without_billing_line,
)
from gateway.conversation.turns import Assistant, LoadedTools, System, ToolCall, ToolResult, Turn, User
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import InvalidRequest

# What Anthropic's servers did on their own, or only they can read.
IGNORED = frozenset(
    {
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "browser_state",
        "code_execution_tool_result",
        "fallback",
        "mcp_tool_listing",
        "mcp_tool_result",
        "mcp_tool_use",
        "redacted_thinking",
        "server_tool_use",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    }
)


class Source(Struct, gc=False):
    type: str = ""
    data: Raw = NULL  # megabytes of base64 are read off the loop, if at all
    url: Raw = NULL  # which may be a data URL
    content: "str | list[Block] | None" = None


class ChangedTool(Struct, gc=False):
    type: str = "tool_reference"
    name: str = ""


class Block(Struct, gc=False):
    """One block of a message, a tool result or a document, of any type."""

    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Raw = NULL
    tool_use_id: str | None = None
    content: "str | list[Block] | dict[str, Raw] | None" = None
    source: Source | str | None = None
    image_url: Raw = NULL  # where a proxy leaves OpenAI's
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tool: ChangedTool | None = None
    tool_changes: "list[Block] | None" = None


class Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None


class BlockReader:
    """Reads one request's messages, in any order."""

    MAX_DEPTH = 4  # a result holds a document, which holds text

    def __init__(self, unknown: UnknownTypes, images: ImageReader) -> None:
        self._unknown, self._images = unknown, images
        self._attach: ReadAttachment = images.show  # as the current message's role has it
        self._loaded: list[str] = []  # the tools that the current message makes available

    def turns(self, message: Message) -> list[Turn]:
        content = message.content or ""
        self._attach = self._images.omit if message.role == "assistant" else self._images.show
        turns: list[Turn]
        if message.role == "system":
            text = without_billing_line(self._join(content))
            turns = [System(text, inline=True)] if text else []
        elif message.role == "assistant":
            turns = [Assistant(content) if isinstance(content, str) else self._assistant(content)]
        else:
            turns = [User(content)] if isinstance(content, str) else self._user(content)
        if self._loaded:
            loaded = LoadedTools(tuple((None, name) for name in self._loaded))
            # Results must follow their calls, with nothing between.
            turns.insert(0 if message.role == "assistant" else len(turns), loaded)
            self._loaded = []
        return turns

    def _assistant(self, blocks: list[Block]) -> Assistant:
        thoughts, calls, texts = [], [], []
        for block in blocks:
            if block.type == "tool_use":
                calls.append(ToolCall(block.id or "", block.name or "", read_arguments(block.input)))
            elif block.type == "thinking":
                thoughts.append(block.thinking or "")
            elif (text := self._text(block, 0)) is not None:
                texts.append(text)
        return Assistant("\n\n".join(texts), "\n\n".join(thoughts), tuple(calls))

    def _user(self, blocks: list[Block]) -> list[Turn]:
        turns: list[Turn] = []
        texts: list[str] = []
        for block in blocks:
            if block.type == "tool_result":
                if texts:
                    turns.append(User("\n\n".join(texts)))
                    texts = []
                turns.append(ToolResult(block.tool_use_id or "", self._join(block.content)))
            elif (text := self._text(block, 0)) is not None:
                texts.append(text)
        if texts or not turns:
            turns.append(User("\n\n".join(texts)))
        return turns

    def _join(self, content: str | list[Block] | dict[str, Raw] | None, depth: int = 0) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if isinstance(content, dict):
            return output_text(content, self._unknown, self._attach)
        if depth > self.MAX_DEPTH:
            raise InvalidRequest(f"messages: blocks are nested more than {self.MAX_DEPTH} levels deep")
        return "\n\n".join([text for block in content if (text := self._text(block, depth)) is not None])

    def _text(self, block: Block, depth: int) -> str | None:
        """None for a block that leaves no text."""
        match block.type:
            case "text":
                return block.text
            case "tool_reference":
                if block.tool_name:
                    self._loaded.append(block.tool_name)
                return block.tool_name
            case "search_result":
                source = block.source if isinstance(block.source, str) else None
                return _lines(block.title, source, self._join(block.content, depth + 1))
            case "compaction":
                changes = self._join(block.tool_changes, depth + 1)
                return _lines(self._join(block.content, depth + 1), changes) or None
            case "tool_addition" | "tool_removal":
                return self._change_tools(block)
            case kind if kind in ATTACHMENTS:
                return _lines(block.title, block.context, self._attachment(block, depth))
            case kind if kind in IGNORED:
                return None
        self._unknown.note(block.type)  # or known, but not in this place
        return block.text

    def _attachment(self, block: Block, depth: int) -> str:
        source = block.source
        if block.type in IMAGES:
            if not isinstance(source, Source):
                return self._attach("image", block.image_url, NULL)
            return self._attach("image", source.url if source.type == "url" else source.data, NULL)
        if isinstance(source, Source) and source.type == "text":
            return read_text(source.data)
        if isinstance(source, Source) and source.type == "content":
            return self._join(source.content, depth + 1)
        return self._attach(ATTACHMENTS[block.type], NULL, NULL)

    def _change_tools(self, block: Block) -> str | None:
        tool = block.tool or ChangedTool()
        if tool.type == "tool_definition":
            raise InvalidRequest(
                "messages: tool_definition is not supported; "
                "declare the tool in `tools` with defer_loading, and add it by a tool_reference"
            )
        if tool.type != "tool_reference":
            if tool.type not in ("mcp_tool_reference", "mcp_toolset_reference"):
                self._unknown.note(tool.type)
            return None
        if block.type == "tool_removal":
            # Taking it out of the list would lose the prefix cache.
            return f"The tool {tool.name} is no longer available."
        self._loaded.append(tool.name)
        return None


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
