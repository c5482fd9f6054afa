"""The temporary folder that the processes of one `forebay serve` share.

Cleaners of temporary folders remove files, in use or not. So ours are kept looking new, and whatever is
removed all the same is made again: the folder here, and each file by the process that has it open.
"""

import hashlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from scheduler_bridge.background import at_exit, end_process, repeat_blocking, start_thread
from scheduler_bridge.errors import StartupError

logger = logging.getLogger("forebay.launch")
CHECK_S = 1.0
MAX_AGE_S = 600


@contextmanager
def temporary_folder() -> Iterator[Path]:
    try:
        temporary = tempfile.TemporaryDirectory(prefix="forebay-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(f"cannot make a temporary folder ({error.strerror}); set TMPDIR") from error
    at_exit(temporary.cleanup)
    with temporary as name:
        job, stop = "keeping the temporary folder", threading.Event()
        keeper = start_thread(job, partial(repeat_blocking, job, partial(keep, Path(name)), CHECK_S, stop))
        try:
            yield Path(name)
        finally:
            stop.set()
            keeper.join()


def keep(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        logger.warning("%s was removed, and has been made again", folder)
    if folder.lstat().st_uid != os.geteuid():
        end_process("keeping the temporary folder", PermissionError(f"another user has taken {folder}"))
    for path in (folder, *folder.rglob("*")):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > MAX_AGE_S:
                os.utime(path)


def is_first(folder: Path, deed: str) -> bool:
    """True for only one of the workers that ask about this deed, or for all if the folder fails them."""
    try:
        (folder / f"done-{hashlib.sha256(deed.encode(errors='replace')).hexdigest()}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


@contextmanager
def warning_once(folder: Path) -> Iterator[None]:
    """Inside the block, only one worker logs each warning. They all find the same things at start-up."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or is_first(folder, record.getMessage())

    handlers = list(logging.root.handlers)
    for handler in handlers:
        handler.addFilter(is_news)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_news)
