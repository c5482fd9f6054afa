"""Seeing that a conversation's turn ends with text, a whole call, or an error that an agent retries."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gateway.errors import EmptyReply, RequestError, UnfinishedCall
from gateway.generation import loops
from gateway.generation.choice import NEVER, Choice
from gateway.reply.events import Event
from gateway.reply.reader import Reader
from scheduler_bridge.protocol import Finish, Ids, Logprobs, Submit


class Resumer(Protocol):
    """The part of a `Generation` that a choice uses."""

    def resume(self, choice: Choice) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class TurnRules(NamedTuple):
    """When the gateway steps into a reply."""

    think_close: Sequence[int]  # the ids that end reasoning
    eos_ids: frozenset[int]
    closes_loops: bool
    thinking_budget: int | None  # the operator's; an engine enforces the one that a client states
    may_be_empty: bool = False  # the reply goes on from an assistant's text, which may be whole already
    is_one_of_many: bool = False  # with `n` above 1, a bad reply does not fail the others


class TurnChoice(Choice):
    """A reply on a conversation route. It closes reasoning that runs on, and continues an empty turn once.

    Both are done by `Generation.resume`, which asks a scheduler to go on from `ids`. The reader is the same
    throughout, so the client sees one reply.
    """

    def __init__(
        self,
        index: int,
        request: Submit,
        prompt_ids: Ids,
        reader: Reader,
        *,
        keep_stop: bool,
        rules: TurnRules,
        generation: Resumer,
    ) -> None:
        super().__init__(index, request, prompt_ids, reader, keep_stop=keep_stop)
        self._rules = rules
        # A strong reference would make a cycle, and keep the prompt's ids until the next collection.
        self._generation: Resumer = weakref.proxy(generation)
        self._closes_loops = rules.closes_loops and not request.sampling.ignore_eos
        self._plan_check()

    def _read(self, new_ids: list[int], finish: Finish | None) -> list[Event]:
        """Checks fall on fixed positions, so that a reply does not depend on how its ids were chunked."""
        events: list[Event] = []
        while len(self.ids) - bool(finish) >= self._check_at:
            count = len(new_ids) - (len(self.ids) - self._check_at)
            events += self._feed(new_ids[:count])
            new_ids = new_ids[count:]
            if cause := self._why_close_reasoning():
                return events + self._go_on(cause, self._check_at)
            self._plan_check()
        return events + super()._read(new_ids, finish)

    def _end(self, last: list[int], finish: Finish | None) -> list[Event]:
        by_model = finish == "stop" and self.reader.stop is None and self._is_models_end(last)
        must_answer = by_model and not self._rules.may_be_empty
        if must_answer and self.reader.is_empty and "empty_turn" not in self.repairs:
            if self._has_room_after(length := len(self.ids) - len(last)):
                return self._go_on("empty_turn", length)
            return self._close(last, "length", by_model=False)
        events = self._close(last, finish, by_model=by_model)
        if self.finish == "stop" and self.in_call:
            self.repairs.append("unfinished_call")
            self._give_up(UnfinishedCall())
        elif must_answer and self.reader.is_empty:
            self.repairs.append("empty_reply")
            self._give_up(EmptyReply())
        return events

    def _give_up(self, error: RequestError) -> None:
        if self._rules.is_one_of_many:
            self.finish = "length"
        else:
            self.finish = None
            self._generation.fail(error)

    def _plan_check(self) -> None:
        position, budget = self.reader.token_count, self._rules.thinking_budget
        self._check_at = NEVER
        # A model whose template leaves `<think>` to it is not yet reasoning at the start.
        if (position and not self.reader.in_reasoning) or self.reader.stop is not None:
            return
        if self._closes_loops:
            next_step = position - position % loops.CHECK_EVERY_TOKENS + loops.CHECK_EVERY_TOKENS
            self._check_at = max(next_step, loops.WINDOW_TOKENS)
        if budget is not None and budget > position:
            self._check_at = min(self._check_at, budget)

    def _why_close_reasoning(self) -> str | None:
        if not self.reader.in_reasoning or not self._has_room_after(self._check_at):
            return None
        if self._check_at == self._rules.thinking_budget:
            return "thinking_budget"
        if self._closes_loops and loops.is_looping(self.ids, self._check_at):
            return "reasoning_loop"
        return None

    def _is_models_end(self, last: list[int]) -> bool:
        """Whether the model chose to end. A client's stop id does not count, unless it is an EOS id too."""
        sampling = self.request.sampling
        if sampling.ignore_eos:
            return False
        return not last or last[0] in self._rules.eos_ids or last[0] not in sampling.stop_ids

    def _has_room_after(self, length: int) -> bool:
        closing = len(self._rules.think_close) if self.reader.in_reasoning else 0
        return length + closing < self.request.sampling.max_tokens

    def _go_on(self, cause: str, length: int) -> list[Event]:
        """Keep `length` ids, close the reasoning if it is open, and have a scheduler write the answer."""
        self.repairs.append(cause)
        self._check_at = NEVER
        del self.ids[length:], self.logprobs[length:]
        added = self._rules.think_close if self.reader.in_reasoning else ()
        self.ids += added
        if (top := self.request.sampling.top_logprobs) is not None:
            # These tokens were forced, so each has probability 1.
            self.logprobs += [Logprobs(0.0, [(token, 0.0)][:top]) for token in added]
        self._generation.resume(self)
        return self._feed(added)
