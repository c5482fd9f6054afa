"""What a template offers beyond `Template` if its prompts can be written a piece at a time."""

from typing import Protocol, runtime_checkable

from gateway.conversation.turns import Conversation, Developer, Setup, System
from gateway.prompt.dialects import GAP
from gateway.prompt.interface import Prompt, Template
from gateway.tokens.segments import Segments


@runtime_checkable
class ResumableTemplate(Template, Protocol):
    """Its prompts are `Segments`: a head, which holds the system text and the tools, and then the turns."""

    def head_turns(self, conversation: Conversation) -> int:
        """How many leading turns the head takes in. It depends on those and on the setup alone."""

    def render_head(self, conversation: Conversation) -> Segments: ...

    def render_after_head(self, conversation: Conversation) -> Prompt:
        """Begins with a control token, if the first turn after the head is a `User` turn."""

    def only_appends(self, setup: Setup) -> bool:
        """Whether no later turn can change what stands before a checkpoint."""


def system_text(conversation: Conversation, head_turns: int) -> str:
    """The setup's system text, and that of the turns which the head takes in."""
    system, turns = conversation.setup.system, conversation.turns[:head_turns]
    leading = [turn.text for turn in turns if isinstance(turn, System | Developer)]
    return GAP.join([system, *leading] if system else leading)
