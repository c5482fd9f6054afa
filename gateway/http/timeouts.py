"""Time-outs of one length on one timer. A timer of the loop's for each would cost every request its own."""

import asyncio
import time
from collections.abc import Callable, Hashable
from itertools import takewhile
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Timeouts(Generic[K]):
    """Calls `on_timeout` with each key that has not been stopped `length_s` after its start."""

    def __init__(self, length_s: float, on_timeout: Callable[[K], None]) -> None:
        self._length_s, self._on_timeout = length_s, on_timeout
        self._due_at: dict[K, float] = {}  # in the order of their starts, which is that of their ends
        self._is_scheduled = False

    def start(self, key: K) -> None:
        """One that is running goes on."""
        self._due_at.setdefault(key, time.monotonic() + self._length_s)
        if not self._is_scheduled:
            self._schedule(self._length_s)

    def stop(self, key: K) -> None:
        self._due_at.pop(key, None)

    def _schedule(self, delay_s: float) -> None:
        self._is_scheduled = True
        asyncio.get_running_loop().call_later(delay_s, self._expire)

    def _expire(self) -> None:
        now, due_at = time.monotonic(), self._due_at
        expired = [*takewhile(lambda key: due_at[key] <= now, due_at)]
        for key in expired:
            del due_at[key]
        self._is_scheduled = False
        if due_at:
            self._schedule(max(next(iter(due_at.values())) - now, 0.001))  # uvloop counts whole milliseconds
        for key in expired:
            self._on_timeout(key)
