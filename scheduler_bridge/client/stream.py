"""One reply, which moves to another scheduler if its own fails."""

import asyncio
import logging
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from scheduler_bridge.background import start_task
from scheduler_bridge.client.errors import Lost, NotAccepted
from scheduler_bridge.client.fleet import Fleet, Placement, Siblings
from scheduler_bridge.client.labels import is_label_in_use
from scheduler_bridge.client.link import Link
from scheduler_bridge.errors import LABEL_IN_USE
from scheduler_bridge.protocol import ID_DTYPE, Ids, Output, Submit

logger = logging.getLogger("forebay.bridge")

# The other schedulers are fullest just after one dies, so a move waits this long for room.
MOVE_PATIENCE_S = 8.0
MOVE_RETRY_S = 0.05


def remainder(request: Submit, generated: Sequence[int]) -> Submit:
    """What is left of a request once `generated` is appended to its prompt."""
    done, sampling, reasoning = len(generated), request.sampling, request.reasoning
    if reasoning and reasoning.end_id in generated:
        reasoning = None
    elif reasoning and reasoning.budget is not None:
        reasoning = replace(reasoning, budget=max(0, reasoning.budget - done))
    sampling = replace(
        sampling, max_tokens=sampling.max_tokens - done, min_tokens=max(0, sampling.min_tokens - done)
    )
    if done:  # the prompt's logprobs came with the first id
        sampling = replace(sampling, prompt_logprobs_from=None)
    return replace(request, sampling=sampling, reasoning=reasoning, resumed=done, buffer_number=None)


class ReplyStream:
    """One reply's outputs. If its scheduler fails, the rest of the reply is requested from another.

    `deliver` gets each id once, and exactly one output with a finish unless `close` comes first.
    """

    def __init__(
        self,
        fleet: Fleet,
        request: Submit,
        ids: Ids,
        deliver: Callable[[Output], None],
        conversation: str | None,
        siblings: Siblings | None = None,
    ) -> None:
        self.moves = 0
        self.placement: Placement | None = None
        self._fleet, self._request, self._ids = fleet, request, ids
        self._deliver: Callable[[Output], None] | None = deliver
        self._conversation = conversation
        self._generated = array("I")
        self._mover: asyncio.Task[object] | None = None
        self._siblings = siblings or Siblings()
        self._early_end: Output | None = None
        self._is_resumed = False  # its scheduler's prompt ends with ids that were generated before

    async def open(self) -> None:
        """Await a scheduler's acceptance, or raise NotAccepted."""
        request = self._request
        await self._place(request, self._ids, lambda link: True)
        if request.label is not None and self.placement:
            others = [link for link in self._fleet.links if link is not self.placement.link]
            if await is_label_in_use(request, others):
                self.close()
                raise NotAccepted("invalid", LABEL_IN_USE)

    def close(self) -> None:
        """Free the scheduler's slot. It never waits, so it is safe in a cancelled scope."""
        self._deliver = None
        if self._mover:
            self._mover.cancel()
        if self.placement:
            self.placement.link.abort(self.placement.id)

    def continuation(self, generated: Sequence[int]) -> "ReplyStream":
        """End this stream, and start one that goes on from `generated` with at least one more id.

        `generated` must be shorter than `max_tokens`, and hold nothing yet that a constraint covers.
        """
        assert self._deliver
        request = self._request
        # SGLang refuses `min_tokens` beside a grammar, which decides by itself where a reply may end.
        if not request.constraint:
            min_tokens = max(request.sampling.min_tokens, len(generated) + 1)
            request = replace(request, sampling=replace(request.sampling, min_tokens=min_tokens))
        stream = ReplyStream(
            self._fleet, request, self._ids, self._deliver, self._conversation, self._siblings
        )
        stream.moves, stream.placement = self.moves, self.placement
        stream._generated.extend(generated)
        self.close()
        end = Output("", finish="error", error="no scheduler could continue the reply")
        stream._mover = start_task(stream._resume(lambda link: True, end))
        return stream

    async def _place(self, request: Submit, ids: Ids, suits: Callable[[Link], bool]) -> None:
        while True:
            try:
                self.placement = await self._fleet.place(
                    request, ids, self._receive, self._conversation, suits, self._siblings
                )
            except Lost:
                if not self._siblings.may_move:
                    raise
            else:
                self._consider_moving()
                return

    def _receive(self, output: Output) -> None:
        if self._deliver is None:
            return
        if output.engine_lives:
            self._deliver(output)
            return
        if output.finish != "error":
            self._generated.extend(output.ids)
            if self._is_resumed and output.cached_tokens:  # of another prompt than the client's
                output = replace(output, cached_tokens=None)
            if output.finish != "length" or len(self._generated) >= self._request.sampling.max_tokens:
                self._deliver(output)
                return
            # This scheduler's context is used up, but another's may be longer.
            self._deliver(replace(output, finish=None))
            output = Output(output.id, finish="length")
        self._early_end = output
        self._consider_moving()

    def _consider_moving(self) -> None:
        # The last output can arrive before `_place` has stored the placement, so both call this.
        end, placement = self._early_end, self.placement
        if self._deliver and end and placement and end.id == placement.id:
            self._early_end = None
            # A planned shutdown is not the request's fault, so it does not count as a failure.
            if end.finish == "error" and not placement.link.draining:
                self._siblings.failed.add(placement.instance)
            if self._siblings.may_move:
                self._mover = start_task(self._move(placement, end))
            else:
                self._deliver(end)

    async def _move(self, old: Placement, end: Output) -> None:
        """Go on elsewhere, or else deliver `end`."""
        request = remainder(self._request, self._generated)
        # A grammar that starts afresh in the middle of a reply would garble it.
        needs_replay = bool(request.constraint and request.resumed and not request.reasoning)
        too_short = old.context_length if end.finish == "length" else 0

        def suits(link: Link) -> bool:
            assert link.welcome
            info = link.welcome.info
            can_resume = not needs_replay or "exact_resume" in info.capabilities
            return link is not old.link and can_resume and info.context_length > too_short

        if await self._resume(suits, end):
            self.moves += 1

    async def _resume(self, suits: Callable[[Link], bool], end: Output) -> bool:
        """Place what is left of the request. If no scheduler takes it, deliver `end` and return False."""
        request = remainder(self._request, self._generated)
        self._is_resumed = bool(self._generated)
        ids = np.concatenate([self._ids, np.array(self._generated, ID_DTYPE)])
        loop = asyncio.get_running_loop()
        deadline = loop.time() + MOVE_PATIENCE_S
        while True:
            try:
                await self._place(request, ids, suits)
                return True
            except NotAccepted as error:
                if error.reason != "full" or loop.time() > deadline:
                    logger.debug("could not resume a request: %s", error)
                    break
            except Exception:
                logger.exception("could not resume a request")
                break
            await asyncio.sleep(MOVE_RETRY_S)
        if self._deliver:
            self._deliver(end)
        return False
