"""Checks fast paths against slow ones, away from the requests that they served."""

import logging
import os
import random
import sys
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

CPU_SHARE = 0.05  # of one core
# Not the lowest priority: a starved thread that holds the GIL would stall the loop.
NICENESS = 10


class Shadow:
    """`on_result(kind, matched)` and `on_mismatch()` are called on the checking thread."""

    def __init__(self, rate: float, on_result: Callable[[str, bool], None]) -> None:
        self._rate = rate
        self._on_result = on_result
        self._busy = threading.Lock()
        self._rested_at = 0.0

    def offer(self, kind: str, check: Callable[[], bool], on_mismatch: Callable[[], None]) -> None:
        """Start `check` if it is sampled, the budget allows and no other is running. Never waits."""
        if random.random() >= self._rate or not self._busy.acquire(blocking=False):
            return
        if time.monotonic() < self._rested_at:
            self._busy.release()
            return
        threading.Thread(
            target=self._run, args=(kind, check, on_mismatch), name="shadow", daemon=True
        ).start()

    def _run(self, kind: str, check: Callable[[], bool], on_mismatch: Callable[[], None]) -> None:
        started, cpu_before = time.monotonic(), time.thread_time()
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
            self._rested_at = started + (time.thread_time() - cpu_before) / CPU_SHARE
            self._busy.release()
