"""Standard output and error that never wait and never fail, whatever their reader or their disk does."""

import io
import logging
import os
import re
import select
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from scheduler_bridge.background import at_exit, start_thread

logger = logging.getLogger("forebay.log")
STDOUT, STDERR = 1, 2
MAX_UNWRITTEN_BYTES = 64 * 2**20
BYTES_PER_ENTRY = 48  # Python's own, for each queued object
FLUSH_S, MAX_BACKOFF_S = 0.1, 2.0
EXIT_PATIENCE_S = 2.0
ESCAPED_AT_ONCE = 65_536  # characters; a search holds the GIL
# JSON leaves these raw, but terminals obey them, or readers end a line or reorder it there.
_CONTROLS = re.compile("[\x80-\x9f\u2028-\u202e\u2066-\u2069]")


class QueuedOutput(io.RawIOBase):
    """A file descriptor that is written from a thread of its own.

    What cannot be written yet is kept and tried again. Past MAX_UNWRITTEN_BYTES, new lines are dropped.
    It takes no lock, so that signal handlers may write too.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._entries: deque[bytes] = deque()
        self._unwritten_bytes = self._dropped = 0
        self._is_writing = self._is_failing = False
        self._wake: SimpleQueue[None] = SimpleQueue()
        start_thread("writing the log", self._run)

    def add(self, lines: bytes) -> None:
        """Have these written within FLUSH_S. It is cheaper than `write`, which wakes the thread."""
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._dropped += 1
        else:
            self._unwritten_bytes += len(lines) + BYTES_PER_ENTRY
            self._entries.append(lines)

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # an engine has forked, and the copy has no thread
            return os.write(self._descriptor, data)
        self.add(bytes(data))
        self._hurry()
        return len(data)

    def finish(self) -> None:
        """Wait a short while for the last lines to be written."""
        self._hurry()
        deadline = time.monotonic() + EXIT_PATIENCE_S
        while (self._entries or self._is_writing) and not self._is_failing and time.monotonic() < deadline:
            time.sleep(0.005)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def close(self) -> None:
        """It serves the whole process, so no wrapper may close it."""

    def _hurry(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def _run(self) -> None:
        entries = self._entries
        while True:
            with suppress(Empty):
                self._wake.get(timeout=FLUSH_S)
            self._is_writing = True
            while entries:
                lines, count = entries.popleft(), 1
                # A pipe keeps this much whole among the writes of several processes.
                while entries and len(lines) + len(entries[0]) <= select.PIPE_BUF:
                    lines, count = lines + entries.popleft(), count + 1
                for part in _escaped(lines):
                    self._write_all(memoryview(part))
                self._unwritten_bytes -= len(lines) + count * BYTES_PER_ENTRY
            self._is_writing = False
            if dropped := self._dropped:
                self._dropped = 0
                logger.warning("the log could not be written for a while; %d lines were dropped", dropped)

    def _write_all(self, data: memoryview) -> None:
        """It cannot use `Retries`, whose message about a failure would wait behind this write."""
        backoff_s = FLUSH_S
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
                self._is_failing = False
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                self._is_failing = True
                time.sleep(backoff_s)
                backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)


def queued(descriptor: int) -> QueuedOutput:
    """This process's one writer of STDOUT or STDERR."""
    return _queued(descriptor, os.getpid())


@cache
def _queued(descriptor: int, pid: int) -> QueuedOutput:
    output = QueuedOutput(descriptor)
    at_exit(output.finish)
    return output


def queue_standard_streams() -> None:
    """From now on no `print`, warning or progress bar in this process can block or raise."""
    sys.stdout, sys.stderr = _as_text(STDOUT), _as_text(STDERR)


class LogHandler(logging.Handler):
    """Writes to standard error without waiting."""

    def __init__(self) -> None:
        super().__init__()
        self._output = queued(STDERR)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._output.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)


def _as_text(descriptor: int) -> io.TextIOWrapper:
    output: Any = queued(descriptor)
    return io.TextIOWrapper(output, "utf-8", "backslashreplace", line_buffering=True)


def _escaped(lines: bytes) -> Iterator[bytes]:
    """With JSON's escapes for control characters, so that a line of JSON keeps its meaning."""
    if lines.isascii():
        yield lines
        return
    text = lines.decode(errors="replace")
    for start in range(0, len(text), ESCAPED_AT_ONCE):
        part = text[start : start + ESCAPED_AT_ONCE]
        yield _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", part).encode()
