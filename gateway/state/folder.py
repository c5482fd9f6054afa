"""The folder of a gateway's SQLite files: `--state-dir`, or a private one that goes when the gateway does."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from gateway.state.database import Database
from gateway.state.files import FileFormat
from scheduler_bridge.errors import StartupError


class StateFolder:
    """Opens each file for one worker, and closes them all at its end."""

    def __init__(self, path: Path | None) -> None:
        self._databases: list[Database] = []
        self._remove = None
        if path is None:
            path = Path(tempfile.mkdtemp(prefix="forebay-state-"))
            self._remove = weakref.finalize(self, _remove, path, os.getpid())
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise StartupError(f"--state-dir: cannot make the folder {path} ({reason})") from error
        self.path = path

    def open(self, file_format: FileFormat) -> Database:
        """Call it at start-up: it waits for the disk, and a damaged or newer file is a `StartupError`."""
        self._databases.append(Database(self.path, file_format))
        return self._databases[-1]

    def problems(self) -> list[str]:
        return [database.problem for database in self._databases if database.problem]

    def close(self) -> None:
        while self._databases:
            self._databases.pop().close()
        if self._remove:
            self._remove()


def _remove(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a server may have forked its workers from the app, and they share it
        shutil.rmtree(path, ignore_errors=True)
