"""One reply, which moves to another scheduler if its own fails."""

import asyncio
import logging
from array import array
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.fleet import Fleet, Placement
from scheduler_bridge.client.link import Link
from scheduler_bridge.protocol import ID_DTYPE, Ids, Output, Submit

logger = logging.getLogger("forebay.bridge")

# A request that kills engines can take two schedulers with it, and no more.
MAX_MOVES = 1
# The survivors are at their fullest just after a death, so a move waits this long for room.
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
    return replace(request, sampling=sampling, reasoning=reasoning, resumed=done)


class Stream:
    """`deliver` gets each id once, and exactly one output with a finish unless `close` comes first."""

    def __init__(
        self,
        fleet: Fleet,
        request: Submit,
        ids: Ids,
        deliver: Callable[[Output], None],
        conversation: str | None,
    ) -> None:
        self.moves = 0
        self.placement: Placement | None = None
        self._fleet, self._request, self._ids = fleet, request, ids
        self._deliver: Callable[[Output], None] | None = deliver
        self._conversation = conversation
        self._generated = array("I")
        self._mover: asyncio.Task[None] | None = None
        self._failure: Output | None = None

    async def open(self) -> None:
        """Await a scheduler's acceptance, or raise NotAccepted."""
        self._settle(await self._fleet.place(self._request, self._ids, self._receive, self._conversation))

    def close(self) -> None:
        """Free the scheduler's place. It never waits, so it is safe in a cancelled scope."""
        self._deliver = None
        if self._mover:
            self._mover.cancel()
        if self.placement:
            self.placement.link.abort(self.placement.id)

    def _receive(self, output: Output) -> None:
        if output.finish == "error":
            self._failure = output
            self._consider_moving()
        elif self._deliver:
            self._generated.extend(output.ids)
            self._deliver(output)

    def _settle(self, placement: Placement) -> None:
        self.placement = placement
        self._consider_moving()

    def _consider_moving(self) -> None:
        # A failure can overtake the task that awaits the verdict: it is handled once both are in.
        if self._deliver and self._failure and self.placement and self._failure.id == self.placement.id:
            failure, self._failure = self._failure, None
            if self.moves < MAX_MOVES:
                self.moves += 1
                self._mover = asyncio.create_task(self._move(self.placement.link, failure))
            else:
                self._deliver(failure)

    async def _move(self, failed: Link, failure: Output) -> None:
        request = remainder(self._request, self._generated)
        ids = np.concatenate([self._ids, np.array(self._generated, ID_DTYPE)])
        # A grammar that starts afresh in the middle of a reply would garble it.
        needs_replay = bool(request.constraint and request.resumed and not request.reasoning)

        def suits(link: Link) -> bool:
            assert link.welcome
            return link is not failed and (
                not needs_replay or "exact_resume" in link.welcome.info.capabilities
            )

        loop = asyncio.get_running_loop()
        deadline = loop.time() + MOVE_PATIENCE_S
        while True:
            try:
                self._settle(await self._fleet.place(request, ids, self._receive, self._conversation, suits))
                return
            except NotAccepted as error:
                if error.reason != "full" or loop.time() > deadline:
                    logger.debug("could not move a request: %s", error)
                    break
            await asyncio.sleep(MOVE_RETRY_S)
        if self._deliver:
            self._deliver(failure)
