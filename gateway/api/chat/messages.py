"""The messages of a Chat Completions request, as turns. Proxies put other APIs' shapes in them."""

from typing import Any, Literal, TypeGuard

from msgspec import Raw, Struct

from gateway.conversation.images import ImageReader, ReadAttachment
from gateway.conversation.parts import NULL, ContentPart, instruction, join_parts, output_text, read_arguments
from gateway.conversation.turns import Assistant, ToolCall, ToolResult, Turn, User
from gateway.conversation.unknown import UnknownTypes

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


class PastFunction(Struct, gc=False):
    name: str | None = None
    arguments: Raw = NULL
    input: str | None = None  # a custom tool's


class PastCall(Struct, gc=False):
    id: str | None = None
    type: str | None = None
    function: PastFunction | None = None
    custom: PastFunction | None = None

    def call(self, unknown: UnknownTypes) -> ToolCall:
        """One of an unknown type has no name, and is kept so that its result still follows a call."""
        if self.custom:
            return ToolCall(self.id or "", self.custom.name or "", {"input": self.custom.input or ""})
        if self.function is None and self.type and self.type not in ("function", "custom"):
            unknown.note(self.type)
        function = self.function or PastFunction()
        return ToolCall(self.id or "", function.name or "", read_arguments(function.arguments))


class ChatPart(ContentPart, gc=False):
    """With the keys of Anthropic's `thinking`, `tool_use` and `tool_result` blocks."""

    thinking: Any = None
    id: str | None = None
    name: str | None = None
    input: Raw = NULL
    tool_use_id: str | None = None
    content: str | list[ContentPart | str] | dict[str, Raw] | None = None


class Message(Struct, gc=False):
    """One element of a Chat Completions request's `messages`, of any role."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ChatPart | str] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # some clients replay an object of their own here
    thinking_blocks: list[ChatPart] | None = None  # LiteLLM's
    refusal: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None

    def turns(self, unknown: UnknownTypes, images: ImageReader) -> tuple[Turn, ...]:
        role, content = self.role, self.content
        if role == "tool" and isinstance(content, str):  # half of an agent's messages
            return (ToolResult(self.tool_call_id or "", content),)
        if role == "assistant":
            return (self._assistant(unknown, images),)
        if isinstance(content, list) and role in ("user", "tool") and any(map(_is_result, content)):
            return _results_and_text(content, self.tool_call_id or "", unknown, images.show)
        text = content if isinstance(content, str) else join_parts(content, unknown, attach=images.show)
        if role == "user":
            return (User(text),)
        if role in ("tool", "function"):
            return (ToolResult(self.tool_call_id or "", text),)
        return instruction(role, text)

    def _assistant(self, unknown: UnknownTypes, images: ImageReader) -> Assistant:
        content, thoughts = self.content, self.thinking_blocks
        calls = [each.call(unknown) for each in self.tool_calls] if self.tool_calls else []
        if self.function_call and not calls:
            calls = [PastCall(function=self.function_call).call(unknown)]
        if isinstance(content, list):
            content, thoughts, uses = _sort_parts(content, thoughts, unknown, images.omit)
            calls = calls or uses  # a proxy may send them in both forms
        text = content or self.refusal or ""
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
        if thoughts and not reasoning:
            texts = (part.thinking or part.text for part in thoughts)
            reasoning = "\n\n".join(each for each in texts if isinstance(each, str))
        if not reasoning and text.startswith(THINK_OPEN) and THINK_CLOSE in text:
            reasoning, _, text = text.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
        return Assistant(text, reasoning, tuple(calls))


def _sort_parts(
    parts: list[ChatPart | str],
    thinking_blocks: list[ChatPart] | None,
    unknown: UnknownTypes,
    attach: ReadAttachment,
) -> tuple[str, list[ChatPart] | None, list[ToolCall]]:
    """An assistant's content as its text, its thoughts and its calls."""
    said: list[ChatPart | str] = []
    thoughts, calls = [], []
    for part in parts:
        if isinstance(part, ChatPart) and part.type in THOUGHTS:
            thoughts.append(part)
        elif isinstance(part, ChatPart) and part.type == "tool_use":
            calls.append(ToolCall(part.id or "", part.name or "", read_arguments(part.input)))
        else:
            said.append(part)
    return join_parts(said, unknown, attach=attach), thinking_blocks or thoughts, calls


def _is_result(part: ChatPart | str) -> TypeGuard[ChatPart]:
    return isinstance(part, ChatPart) and part.type == "tool_result"


def _results_and_text(
    parts: list[ChatPart | str], call_id: str, unknown: UnknownTypes, attach: ReadAttachment
) -> tuple[Turn, ...]:
    turns: list[Turn] = []
    for part in parts:
        if _is_result(part):
            turns.append(ToolResult(part.tool_use_id or call_id, output_text(part.content, unknown, attach)))
        else:
            turns.append(User(join_parts([part], unknown, attach=attach)))
    return tuple(turns)
