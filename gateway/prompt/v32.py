"""The prompts of DeepSeek V3.2, where reasoning is kept only after the last user message."""

from collections.abc import Hashable
from typing import NamedTuple

from gateway.conversation.turns import (
    Assistant,
    Conversation,
    Developer,
    LoadedTools,
    Setup,
    System,
    ToolCall,
    ToolResult,
    Turn,
    User,
)
from gateway.prompt.deepseek import DeepSeekTemplate, Draft, in_call_order, reminder
from gateway.prompt.dialects import ASSISTANT, BOS, EOS, GAP, THINK_CLOSE, USER
from gateway.prompt.interface import Checkpoint, Prompt
from gateway.prompt.resumable import system_text
from gateway.tokens.segments import Segments


class RenderState(NamedTuple):
    after_results: bool = False
    # Whether the assistant turns since the last user message were written with their reasoning.
    # None if there are none, or thinking is off: then no later turn can change them.
    kept_reasoning: bool | None = None


class V32Template(DeepSeekTemplate):
    """Renders a conversation as DeepSeek V3.2's prompt, whole or from a checkpoint on."""

    name = "v32"
    default_thinking = False

    def render(self, conversation: Conversation) -> Prompt:
        return self._write_turns(
            self._head(conversation), conversation, self.head_turns(conversation), RenderState()
        )

    def render_head(self, conversation: Conversation) -> Segments:
        draft = self._head(conversation)
        return Segments(draft.runs, draft.controls)

    def render_after_head(self, conversation: Conversation) -> Prompt:
        return self._write_turns(Draft(), conversation, self.head_turns(conversation), RenderState())

    def only_appends(self, setup: Setup) -> bool:
        return not setup.thinking

    def head_turns(self, conversation: Conversation) -> int:
        for index, turn in enumerate(conversation.turns):
            if not isinstance(turn, System | Developer) or (isinstance(turn, System) and turn.inline):
                return index
        return len(conversation.turns)

    def resume(self, conversation: Conversation, state: Hashable) -> Prompt | None:
        assert isinstance(state, RenderState)
        turns = conversation.turns
        if not turns or not isinstance(turns[0], Assistant):
            return None
        if state.kept_reasoning is not None and state.kept_reasoning != (_last_user(turns, 0) < 0):
            return None
        return self._write_turns(Draft(), conversation, 0, state)

    def _head(self, conversation: Conversation) -> Draft:
        draft = Draft()
        draft.add(BOS, system_text(conversation, self.head_turns(conversation)))
        self._write_tools_and_format(draft, conversation.setup, conversation.setup.tools)
        return draft

    def _write_turns(
        self, draft: Draft, conversation: Conversation, start: int, state: RenderState
    ) -> Prompt:
        setup, turns = conversation.setup, conversation.turns
        last_user = _last_user(turns, start)
        calls: tuple[ToolCall, ...] = ()
        index = start
        while True:
            end = next(
                (at for at in range(index, len(turns)) if isinstance(turns[at], Assistant)), len(turns)
            )
            if end > index or index == start:
                state = _write_inputs(draft, turns[index:end], calls, state)
                draft.checkpoints.append(Checkpoint(end, len(draft.controls), state))
            if not state.after_results:
                draft.add(ASSISTANT)
            if end == len(turns):
                return self._begin_reply(draft, setup)
            turn = turns[end]
            assert isinstance(turn, Assistant)
            if conversation.continue_final and end == len(turns) - 1:
                return self._continue(draft, setup, turn)
            keep_reasoning = setup.thinking and end > last_user
            self._write_assistant(draft, turn, keep_reasoning=keep_reasoning)
            draft.add(EOS)
            state = RenderState(kept_reasoning=keep_reasoning if setup.thinking else None)
            calls, index = turn.calls, end + 1


def _last_user(turns: list[Turn], start: int) -> int:
    """The index of the last turn that is written as a user message, or -1."""
    for index in reversed(range(start, len(turns))):
        turn = turns[index]
        if isinstance(turn, User) or (isinstance(turn, System | Developer) and _opens(turns, index, start)):
            return index
    return -1


def _opens(turns: list[Turn], index: int, start: int) -> bool:
    """Whether nothing is written between this turn and the head or an assistant's turn."""
    while index > start and isinstance(turns[index - 1], LoadedTools):
        index -= 1
    return index == start or isinstance(turns[index - 1], Assistant)


def _write_inputs(
    draft: Draft, turns: list[Turn], calls: tuple[ToolCall, ...], state: RenderState
) -> RenderState:
    """Write the turns between two assistant turns, less the header that follows the last."""
    # Each is a user message (no results) or a list of results, with the text that ends it.
    messages: list[tuple[list[ToolResult], list[str]]] = []
    for turn in turns:
        if isinstance(turn, User):
            messages.append(([], [turn.text]))
        elif isinstance(turn, ToolResult):
            if not messages or not messages[-1][0]:
                messages.append(([], []))
            messages[-1][0].append(turn)
        elif isinstance(turn, System | Developer):
            if not messages:
                messages.append(([], []))
            messages[-1][1].append(reminder(turn.text))

    for position, (results, texts) in enumerate(messages):
        if position:
            if not state.after_results:
                draft.add(ASSISTANT)
            draft.add(THINK_CLOSE)
        if results:
            bodies = [result.text for result in in_call_order(results, calls)]
            bodies[-1] = GAP.join([bodies[-1], *texts])
            listed = "".join(f"\n<result>{body}</result>" for body in bodies)
            draft.append(f"{GAP}<function_results>{listed}\n</function_results>{GAP}")
            state = RenderState(True, state.kept_reasoning)
        else:
            draft.add(USER, GAP.join(texts))
            state = RenderState()
    return state
