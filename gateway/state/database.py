"""One worker's connection to a SQLite file that all workers share."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.errors import Unavailable
from gateway.state.files import FileFormat, connect, prepare
from scheduler_bridge.errors import StartupError

T = TypeVar("T")
logger = logging.getLogger("forebay.state")


class StateUnavailable(Unavailable):
    """A transaction failed and changed nothing: the disk is full, say, or another program holds the file."""


class Database:
    """Runs transactions in order, on a thread of its own, so that the loop never waits for the disk.

    If a caller is cancelled, its transaction is dropped unless it has begun. A committed one survives the
    death of the process; a power cut may lose the last ones, and damages nothing.
    """

    def __init__(self, folder: Path, file_format: FileFormat) -> None:
        self.path, self._format = folder / file_format.name, file_format
        prepare(self.path, file_format)
        self.problem = ""  # why writes fail, until one succeeds
        self._connection: sqlite3.Connection | None = None  # opened on the thread, and so after any fork
        self._inode = _inode_of(self.path)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=self.path.stem)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """All of `work` sees the file as it was at one moment."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, work, writes=False))

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """No other worker writes meanwhile. If `work` raises, nothing of it is kept."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, work, writes=True))

    def close(self) -> None:
        """Waits for the transactions that were asked for."""
        self._thread.submit(lambda: self._connection.close() if self._connection else None)
        self._thread.shutdown()

    def _transact(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        try:
            with self._connected() as connection:  # commits, or rolls back
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                result = work(connection)
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise  # a fault of the caller's, and not of the file
        except (sqlite3.DatabaseError, StartupError) as error:
            reason = "it is gone or damaged" if isinstance(error, StartupError) else error
            problem = f"cannot use {self.path.name} ({reason})"
            if problem != self.problem:
                self.problem = problem
                logger.error("cannot use %s: %s", self.path, error)
            raise StateUnavailable(f"the gateway {problem}; try again") from error
        if writes and self.problem:
            self.problem = ""
            logger.info("%s can be written again", self.path)
        return result

    def _connected(self) -> sqlite3.Connection:
        """A file that was removed, as by a cleaner of temporary folders, is made again for all workers."""
        if self._connection and _inode_of(self.path) != self._inode:
            logger.warning("%s was removed or replaced; opening it again", self.path)
            prepare(self.path, self._format, self._connection)
            self._connection.close()
            self._connection = None
        if self._connection is None:
            if _inode_of(self.path) != self._inode:
                prepare(self.path, self._format)
            self._inode, self._connection = _inode_of(self.path), connect(self.path)
            self._connection.execute("PRAGMA synchronous = NORMAL")
        return self._connection


def _inode_of(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0
