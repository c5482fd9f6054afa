"""Child processes that come back when they die, and never outlive their parent."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from gateway.observe.logs import configure_logging
from scheduler_bridge.background import start_thread
from scheduler_bridge.errors import StartupError
from scheduler_bridge.output import queue_standard_streams

logger = logging.getLogger("forebay.launch")

FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 60.0
Work = Callable[[Callable[[], None]], None]  # calls its argument once it serves


def exit_on_signals() -> None:
    """Until a server takes these signals over, they unwind the stack, so that every clean-up runs."""

    def leave(*_: object) -> None:
        # Wrappers and supervisors often deliver SIGTERM twice. Only a second Ctrl-C means hurry.
        signal.signal(signal.SIGTERM, lambda *_: None)
        sys.exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


class Child:
    """Supervises one process. If that dies before it has ever served, restarting would not help."""

    def __init__(
        self,
        name: str,
        work: Work,
        folder: Path,
        on_failure: Callable[[StartupError], None],
        on_exit: Callable[[int], None] = lambda pid: None,
    ) -> None:
        self.name = name
        self._work, self._folder = work, folder
        self._on_failure, self._on_exit = on_failure, on_exit
        self._stopping, self._ended = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._process: BaseProcess | None = None

    def start(self) -> None:
        start_thread(f"supervising the {self.name}", self._run)

    def terminate(self) -> None:
        with self._lock:
            self._stopping.set()
            if self._process:
                self._process.terminate()

    def wait(self, timeout_s: float | None = None) -> None:
        # Not `join`: after a signal has interrupted it, Python 3.12 and older take the thread for ended.
        self._ended.wait(timeout_s)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self.wait()

    def _run(self) -> None:
        self._supervise()
        self._ended.set()

    def _supervise(self) -> None:
        has_served, backoff_s = False, FIRST_BACKOFF_S
        while True:
            started_at = time.monotonic()
            try:
                problem, served = self._run_once()
            except OSError as error:
                problem, served = f"cannot start the {self.name} ({error.strerror})", False
            has_served |= served
            if self._stopping.is_set():
                return
            if not has_served:
                self._on_failure(StartupError(problem))
                return
            if served and time.monotonic() - started_at > MAX_BACKOFF_S:
                backoff_s = FIRST_BACKOFF_S
            logger.error("%s; restarting it in %g s", problem, backoff_s)
            self._stopping.wait(backoff_s)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)

    def _run_once(self) -> tuple[str, bool]:
        """Return why the process ended, and whether it served."""
        context = multiprocessing.get_context("spawn")
        news, child_end = context.Pipe(duplex=False)
        with news:
            with self._lock, child_end:
                if self._stopping.is_set():
                    return "", False
                process = context.Process(target=_main, args=(self._work, child_end, self._folder))
                process.start()
                self._process = process
            # Its own children may hold its pipes open, so only a wait for the process itself is sure.
            while process.is_alive():
                wait([process.sentinel], timeout=0.2)
            reports = []
            with suppress(EOFError):
                while news.poll():
                    reports.append(news.recv_bytes().decode())
        assert process.pid
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # an engine's own workers
        with suppress(OSError):
            self._on_exit(process.pid)
        problem = reports[-1] if reports else ""
        return problem or f"the {self.name} exited with status {process.exitcode}", "" in reports


def _main(work: Work, news: Connection, folder: Path) -> None:
    os.setsid()  # Ctrl-C is for the parent, which stops its children in the right order
    start_thread("following the parent", partial(_follow_parent, folder))
    queue_standard_streams()
    configure_logging()
    exit_on_signals()
    try:
        work(lambda: news.send_bytes(b""))
    except StartupError as error:
        news.send_bytes(str(error).encode()[:4000])
        sys.exit(1)


def _follow_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
