"""A conversation as every API reads it and every template writes it."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

# A whole number is V4.1's scale, 1 to 100.
Effort: TypeAlias = Literal["low", "high", "max"] | int
ToolName: TypeAlias = tuple[str | None, str]  # its namespace, and its name there


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # exactly as sent
    strict: bool = False
    namespace: str | None = None
    namespace_description: str = ""
    deferred: bool = False  # listed only once a result refers to it, where the dialect can
    custom: bool = False  # takes free text, shown to the model as one string parameter, `input`
    finds_tools: bool = False  # the search of Responses, whose calls are items of a type of their own


class ReplyFormat(Struct, frozen=True):
    schema: dict[str, Any] | None = None  # None: any JSON object


class Setup(Struct, frozen=True, kw_only=True):
    """All that shapes the prompt apart from the turns. Equal JSON of two setups means an equal head."""

    thinking: bool
    effort: Effort = "high"
    system: str = ""  # from a field of its own; leading `System` turns follow it
    tools: tuple[Tool, ...] = ()  # none for `tool_choice: none`, one for a named choice
    must_call: bool = False
    parallel_calls: bool = True
    holds_calls: bool = False  # the operator wants a grammar, though the client asks for none
    reply_format: ReplyFormat | None = None
    template_arguments: dict[str, Any] = {}  # variables for a Jinja template
    max_images: int = 0  # that the model can be shown

    @property
    def is_constrained(self) -> bool:
        """Whether it promises something about the reply that only a grammar can keep."""
        if self.reply_format or self.must_call or self.holds_calls:
            return True
        return bool(self.tools) and (not self.parallel_calls or any(tool.strict for tool in self.tools))


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: dict[str, Any] | str  # text that was not a JSON object stays text
    namespace: str | None = None


class System(Struct, frozen=True, gc=False):
    text: str
    inline: bool = False  # V3.2 and V4 keep it out of the head, even ahead of every other turn


class Developer(Struct, frozen=True, gc=False):
    text: str


class User(Struct, frozen=True, gc=False):
    text: str


class Assistant(Struct, frozen=True, gc=False):
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class ToolResult(Struct, frozen=True, gc=False):
    call_id: str
    text: str


class LoadedTools(Struct, frozen=True, gc=False):
    """Where these tools of the setup became available, as after the results that refer to them."""

    names: tuple[ToolName, ...]


Turn: TypeAlias = System | Developer | User | Assistant | ToolResult | LoadedTools


class Conversation(Struct, frozen=True):
    setup: Setup
    turns: list[Turn]
    origins: list[int]  # for each turn, the index of the request's message in which it starts
    continue_final: bool = False  # the reply goes on from a final `Assistant` turn


class Defaults(Struct, frozen=True):
    """For requests that do not say."""

    thinking: bool
    effort: Effort = "high"
    messages_thinking: bool = False  # on Anthropic's API, silence means off
    max_images: int = 0  # which no request can change
