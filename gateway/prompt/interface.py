"""What every template offers, and what it gives back."""

from collections.abc import Hashable
from typing import Protocol

from msgspec import Struct

from gateway.conversation.turns import Conversation, Setup, Tool
from gateway.formats.interface import CallFormat
from gateway.tokens.segments import Segments
from scheduler_bridge.protocol import Constraint


class Checkpoint(Struct, frozen=True, gc=False):
    """A place where a prompt can be cut, and go on with other turns.

    One stands before each `Assistant` turn and before the generation header, except right after
    another `Assistant` turn, which an API may merge with whatever follows it.
    """

    turn: int  # the first turn after the cut
    control: int  # the first control token after the cut
    state: Hashable


class Prompt(Struct, frozen=True):
    content: Segments | str  # a string is encoded as the tokenizer would, with no special tokens added
    in_reasoning: bool = False  # the reply starts inside its reasoning
    in_block: bool = False  # the reply starts inside a block of calls
    checkpoints: list[Checkpoint] = []

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else self.content.text()


class Template(Protocol):
    name: str
    default_thinking: bool
    may_open_reasoning: bool  # the model may write `<think>` itself, where the prompt has not
    calls: CallFormat  # how the model writes tool calls

    def render(self, conversation: Conversation) -> Prompt: ...

    def resume(self, conversation: Conversation, state: Hashable) -> Prompt | None:
        """The rest of a prompt, given the same `Setup` and only the turns from a checkpoint on.

        None if those turns would change what came before the checkpoint.
        """

    def constraint(self, setup: Setup) -> Constraint | None:
        """What the reply must match once its reasoning has ended."""

    def tool_name(self, tool: Tool) -> str:
        """The name that the model reads, and writes in a call."""
