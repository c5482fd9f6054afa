"""Checks fast paths against slow ones, away from the requests that they served."""

import logging
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from scheduler_bridge.background import start_thread

logger = logging.getLogger(__name__)

CPU_SHARE = 0.05  # of one core
# Not the lowest priority: a starved thread that holds the GIL would stall the loop.
NICENESS = 10


class Shadow:
    """Runs a sample of the checks that it is offered, one at a time, within a budget of CPU time.

    `on_result(kind, matched)` and `on_mismatch()` are called on the checking thread.
    """

    def __init__(self, rate: float, on_result: Callable[[str, bool], None]) -> None:
        self._rate = rate
        self._on_result = on_result
        self._busy = threading.Lock()
        self._thread: threading.Thread | None = None
        self._started = self._rested_at = 0.0

    def offer(self, kind: str, check: Callable[[], bool], on_mismatch: Callable[[], None]) -> None:
        """Start `check` if it is sampled, the budget allows and no other is running. Never waits."""
        if random.random() >= self._rate or not self._busy.acquire(blocking=False):
            return
        if time.monotonic() < self._rested_at:
            self._busy.release()
            return
        start_thread("shadow", partial(self._run, kind, check, on_mismatch))

    def rest(self) -> None:
        """A long check calls this between its steps. Without pauses it would slow requests for seconds."""
        if threading.current_thread() is self._thread:
            time.sleep(max(0, self._paid_for_at() - time.monotonic()))

    def _paid_for_at(self) -> float:
        return self._started + time.thread_time() / CPU_SHARE  # each check has a new thread

    def _run(self, kind: str, check: Callable[[], bool], on_mismatch: Callable[[], None]) -> None:
        self._thread, self._started = threading.current_thread(), time.monotonic()
        try:
            if sys.platform == "linux":  # elsewhere this would slow the whole process
                os.nice(NICENESS)
            matched = check()
            if not matched:
                logger.error("the %s shadow check found a mismatch; its fast path is now off", kind)
                on_mismatch()
            self._on_result(kind, matched)
        except Exception as error:
            # The error's message could quote a prompt.
            logger.error("the %s shadow check raised %s", kind, type(error).__name__)
        finally:
            self._rested_at = self._paid_for_at()
            self._busy.release()
