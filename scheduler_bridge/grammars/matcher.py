"""One reply's position in its grammar. Another process computes its masks, so an engine never waits long."""

import threading
import time
from array import array
from collections.abc import Collection
from multiprocessing.connection import Connection, wait

import numpy as np
from numpy.typing import NDArray

from scheduler_bridge.grammars.errors import BadGrammar, HelperFailed, OverBudget
from scheduler_bridge.grammars.messages import DONE, PATIENCE_S, STARTED

MAX_ASKED_IDS = 8192  # in one message, so that it fits the socket's buffer and sending never blocks


class Matcher:
    """Call `ask`, then `allowed` once it `is_ready`, then `accept` with the chosen id, and so on."""

    def __init__(
        self, connection: Connection, vocab_size: int, stop_ids: Collection[int], subject: str, mask_s: float
    ) -> None:
        self.connection = connection
        self.ended = False
        self.closed = threading.Event()
        self._vocab_size, self._stop_ids, self._subject, self._mask_s = vocab_size, stop_ids, subject, mask_s
        self._asked_at = 0.0
        self._unsent = array("I")
        self._has_started = self._is_asking = False
        self._answer: bytes | Exception | None = None

    def accept(self, token: int) -> None:
        self._unsent.append(token)
        self._answer = None
        self.ended = token in self._stop_ids

    def ask(self) -> bool:
        """Have the next mask computed. False if that was done before."""
        if self._is_asking or self._answer is not None:
            return False
        self._is_asking, self._asked_at = True, time.monotonic()
        try:
            self.connection.send_bytes(self._unsent[:MAX_ASKED_IDS].tobytes())
        except OSError:
            self._answer = HelperFailed()
        del self._unsent[:MAX_ASKED_IDS]
        return True

    def is_ready(self) -> bool:
        while self._answer is None and self.connection.poll():
            self._receive()
        if self._answer is None and self._is_asking and time.monotonic() > self._asked_at + PATIENCE_S:
            self._answer = HelperFailed()
        return self._answer is not None

    def allowed(self) -> NDArray[np.bool_]:
        """[vocabulary] which ids may come next."""
        assert self._answer is not None
        if isinstance(self._answer, Exception):
            raise self._answer
        bits = np.frombuffer(self._answer, np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def close(self) -> None:
        self.closed.set()
        self.connection.close()

    def _receive(self) -> None:
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            problem = f"it needs more than {self._mask_s:g} s to choose one token; simplify its patterns"
            self._answer = OverBudget(self._subject, problem) if self._has_started else HelperFailed()
            return
        kind, rest = message[:1], message[1:]
        if kind == STARTED:
            self._has_started = True
            return
        self._is_asking = False
        if kind != DONE:
            self._answer = BadGrammar(self._subject, rest.decode(errors="replace"))
        elif self._unsent:
            self.ask()
        else:
            self._answer = rest


def await_masks(matchers: Collection[Matcher], timeout_s: float, *, any_will_do: bool = False) -> None:
    deadline = time.monotonic() + timeout_s
    while late := [each.connection for each in matchers if not each.is_ready()]:
        left_s = deadline - time.monotonic()
        if left_s <= 0 or (any_will_do and len(late) < len(matchers)):
            return
        wait(late, left_s)
