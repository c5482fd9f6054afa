"""Messages for the operator, and one JSON line for each request. Both go to standard error."""

import logging
import select
import sys
import threading
from collections import deque

import msgspec

from gateway.observe.record import Record

MAX_UNWRITTEN_BYTES = 64 * 2**20
FLUSH_S = 0.1
logger = logging.getLogger("forebay.log")


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for name in ("forebay", "gateway", "scheduler_bridge"):
        logging.getLogger(name).setLevel(logging.INFO)


class RequestLog:
    """Written from a thread of its own, so that a stalled reader of the log stalls no request."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        # Each of these has one writer, so neither needs a lock.
        self._added_bytes = self._written_bytes = 0
        self._is_dropping = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="request-log", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(timeout=2)

    def add(self, record: Record) -> None:
        if self._added_bytes - self._written_bytes > MAX_UNWRITTEN_BYTES:
            self._is_dropping = True
            return
        line = msgspec.json.encode(record) + b"\n"
        self._added_bytes += len(line)
        self._lines.append(line)

    def _write(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(FLUSH_S)
            while self._lines:
                lines = self._lines.popleft()
                while self._lines and len(lines) + len(self._lines[0]) <= select.PIPE_BUF:
                    lines += self._lines.popleft()  # a pipe keeps this much whole among the workers' writes
                sys.stderr.write(lines.decode())
                self._written_bytes += len(lines)
            if self._is_dropping:
                self._is_dropping = False
                logger.warning("standard error was not being read; some requests' lines were dropped")
