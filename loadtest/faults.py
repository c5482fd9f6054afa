"""Faults to inflict on processes that `loadtest.servers` has started. Each lasts for a `with` block."""

import os
import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil


class LogPipe:
    """A named pipe for a server's output. It is read only by `read`, so in between it is a stalled log."""

    def __init__(self, path: Path) -> None:
        os.mkfifo(path)
        self._path = path
        self._reader: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.writer = os.open(path, os.O_WRONLY)
        self.data = bytearray()  # all that has been read

    def read(self) -> bytearray:
        with suppress(BlockingIOError):
            while self._reader is not None and (chunk := os.read(self._reader, 2**20)):
                self.data += chunk
        return self.data

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Every write fails with a broken pipe."""
        self._close_reader()
        try:
            yield
        finally:
            self._reader = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self) -> None:
        self._close_reader()
        os.close(self.writer)

    def _close_reader(self) -> None:
        if self._reader is not None:
            os.close(self._reader)
            self._reader = None


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@contextmanager
def lowered_limit(pid: int, kind: int, soft: int) -> Iterator[None]:
    """`kind` is one of `resource`'s, such as RLIMIT_NOFILE. Linux only."""
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


@contextmanager
def idle_connections(port: int, count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            with suppress(ConnectionError):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        yield
