"""Making, checking and upgrading a SQLite file that has a format version."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from scheduler_bridge.errors import StartupError

APPLICATION_ID = int.from_bytes(b"FBAY")
BUSY_TIMEOUT_S = 5.0  # how long to wait for another worker's write


class FileFormat(NamedTuple):
    """A file's name, and the SQL that builds it. A released step never changes: a new format adds one."""

    name: str
    steps: tuple[str, ...]  # the first makes version 1, the second upgrades that to version 2, and so on

    @property
    def version(self) -> int:
        return len(self.steps)


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """The file must exist. Transactions are the caller's to begin."""
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=BUSY_TIMEOUT_S, isolation_level=None)


def prepare(path: Path, file_format: FileFormat, removed: sqlite3.Connection | None = None) -> None:
    """Leave a sound file of the current version at `path`, or raise and leave what is there untouched.

    `removed` is a connection to the file that used to be there. A new file gets its contents.
    """
    with _explained(path), _locked(path.parent):
        if not path.exists():
            _create(path, file_format, removed)
        with inspected(path, file_format) as connection:
            version = _number(connection, "user_version")
        if not os.access(path, os.W_OK):
            raise StartupError(f"cannot write to {path}; give it to the user that runs the gateway")
        if version < file_format.version:
            with closing(connect(path)) as connection:
                _build(connection, file_format.steps, since=version)


@contextmanager
def inspected(path: Path, file_format: FileFormat) -> Iterator[sqlite3.Connection]:
    """A connection that changes nothing, to a file that is sound and no newer than this release."""
    # On closing, a writer would move a write-ahead log into the file, and a reader would leave a new one.
    mode = "ro" if os.access(f"{path}-wal", os.F_OK) else "rw"
    with _explained(path), closing(connect(path, mode)) as connection:
        connection.execute("PRAGMA query_only = ON")
        _check(connection, path, file_format)
        yield connection


def _check(connection: sqlite3.Connection, path: Path, file_format: FileFormat) -> None:
    version = _number(connection, "user_version")
    if version > file_format.version:
        raise StartupError(
            f"{path} has format version {version}, and this release reads up to {file_format.version}. "
            "It was left untouched; upgrade Forebay, or choose another --state-dir"
        )
    if _number(connection, "application_id") != APPLICATION_ID or version < 1:
        raise _damaged(path, "it is empty, or Forebay did not write it")
    (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise _damaged(path, verdict.splitlines()[-1])
    with closing(sqlite3.connect(":memory:")) as expected:
        _build(expected, file_format.steps[:version], since=0)
        if missing := _columns(expected) - _columns(connection):
            raise _damaged(path, f"it lacks the column {min(missing)}")


def _create(path: Path, file_format: FileFormat, removed: sqlite3.Connection | None) -> None:
    """Under another name first, so that a crash leaves no half-made file."""
    draft = Path(f"{path}.new")
    for stale in (draft, f"{draft}-journal", f"{path}-wal", f"{path}-shm"):
        Path(stale).unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with closing(connect(draft)) as connection:
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that a user of the file can shrink it
        _build(connection, file_format.steps, since=0)
        if removed:
            removed.backup(connection)
        connection.execute("PRAGMA journal_mode = WAL")  # readers and the writer do not wait for each other
    draft.rename(path)


def _build(connection: sqlite3.Connection, steps: tuple[str, ...], *, since: int) -> None:
    script = ";".join(["BEGIN IMMEDIATE", *steps[since:], f"PRAGMA user_version = {len(steps)}", "COMMIT"])
    connection.executescript(script)


def _number(connection: sqlite3.Connection, pragma: str) -> int:
    return int(connection.execute(f"PRAGMA {pragma}").fetchone()[0])


def _columns(connection: sqlite3.Connection) -> set[str]:
    query = "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    return {name for (name,) in connection.execute(query)}


def _damaged(path: Path, reason: object) -> StartupError:
    return StartupError(
        f"{path} is damaged ({reason}). It was left untouched; restore it, or move it away to start afresh"
    )


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"cannot open {path} ({reason}); check --state-dir and its owner") from error
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Workers start together, and only one of them may make or upgrade a file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
