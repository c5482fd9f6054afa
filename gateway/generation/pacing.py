"""Starting the replies of a batch a few at a time, when there are more than its key has permits for."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from gateway.admission.permits import Allowance
from gateway.generation.choice import Choice
from scheduler_bridge.background import start_task
from scheduler_bridge.client.errors import NotAccepted

logger = logging.getLogger("forebay.app")
# The response may have begun, so a reply that finds the schedulers full waits for room.
ROOM_PATIENCE_S, ROOM_RETRY_S = 60.0, 0.25


class Pacer:
    """Starts the choices in order. The permit of one that ends goes to the next."""

    def __init__(
        self,
        allowance: Allowance,
        choices: Sequence[Choice],
        start: Callable[[Choice], Awaitable[None]],
        fail: Callable[[NotAccepted], None],
    ) -> None:
        self._allowance, self._start, self._fail = allowance, start, fail
        self._waiting = deque(choices)
        self._running = 0
        self._task: asyncio.Task[None] | None = None
        self._has_ended = asyncio.Event()
        self.is_aborted = False

    async def begin(self) -> None:
        """Start those that have a permit now. Their refusal is raised, and comes before the response."""
        while self._waiting and self._has_permit():
            await self._start(self._next())
        if self._waiting:
            self._task = start_task(self._start_rest())

    def finished(self, choice: Choice) -> None:
        self._running -= 1
        self.is_aborted |= choice.finish == "abort"
        self._allowance.resize(self._running + len(self._waiting))
        self._has_ended.set()

    def close(self) -> None:
        self._waiting.clear()
        if self._task:
            self._task.cancel()

    def _has_permit(self) -> bool:
        return self._running < self._allowance.resize(self._running + len(self._waiting))

    def _next(self) -> Choice:
        self._running += 1
        return self._waiting.popleft()

    async def _start_rest(self) -> None:
        try:
            while self._waiting:
                if self.is_aborted or self._has_permit():
                    await self._start_patiently(self._next())
                else:
                    self._has_ended.clear()
                    await self._has_ended.wait()
        except NotAccepted as error:
            self._fail(error)
        except Exception:
            logger.exception("could not start a reply of a batch")
            self._fail(NotAccepted("unavailable", "the gateway failed; its log has the cause"))

    async def _start_patiently(self, choice: Choice) -> None:
        for _ in range(round(ROOM_PATIENCE_S / ROOM_RETRY_S)):
            try:
                return await self._start(choice)
            except NotAccepted as error:
                if error.reason != "full":
                    raise
            await asyncio.sleep(ROOM_RETRY_S)
        return await self._start(choice)
