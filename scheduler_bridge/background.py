"""The one way to run work that nobody awaits, so that a process is either healthy or gone.

    start_task(coroutine)                   runs on the loop; if it raises, the process ends
    start_thread(name, work)                the same, on a thread of its own
    repeat(name, work, interval_s)          a coroutine that calls `work` for ever; a failure is retried
    repeat_blocking(name, work, ...)        the same, for a thread
    running(coroutine, ...)                 tasks that last as long as an `async with` block

Work done for one request catches its own errors, and fails that request alone.
"""

import asyncio
import atexit
import inspect
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
logger = logging.getLogger("forebay.background")

FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 8.0
LAST_WORDS_S = 3.0
_last_steps: list[Callable[[], object]] = []
_tasks: set[asyncio.Task[Any]] = set()  # the loop itself keeps only weak references


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """It may return or be cancelled. If it raises, the process ends."""
    task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
    _tasks.add(task)
    task.add_done_callback(_task_ended)
    return task


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """It may return, and does not keep the process alive. If it raises, the process ends."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            end_process(name, error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


@asynccontextmanager
async def running(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Start these tasks. At the end of the block, cancel them and await their clean-up."""
    tasks = [start_task(each) for each in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def repeat(name: str, work: Callable[[], object], interval_s: float) -> NoReturn:
    """Wait `interval_s`, call `work`, await its result if that is awaitable, and so on until cancelled.

    `name` says what it does, as in "reloading the key file".
    """
    retries = Retries(name, interval_s)
    while True:
        await asyncio.sleep(retries.wait_s)
        with retries:
            if inspect.isawaitable(result := work()):
                await result


def repeat_blocking(name: str, work: Callable[[], object], interval_s: float, stop: threading.Event) -> None:
    """As `repeat`, until `stop` is set."""
    retries = Retries(name, interval_s)
    while not stop.wait(retries.wait_s):
        with retries:
            work()


class Retries:
    """Surrounds each attempt at repeated work. It swallows and logs a failure, and lengthens `wait_s`."""

    def __init__(self, name: str, interval_s: float) -> None:
        self.wait_s = interval_s  # before the next attempt
        self._name, self._interval_s = name, interval_s
        self._problem: type[BaseException] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> bool:
        if error is None:
            if self._problem:
                logger.info("%s works again", self._name)
            self._problem, self.wait_s = None, self._interval_s
        elif isinstance(error, Exception):
            if kind is not self._problem:  # a lasting fault is logged once
                # The system's refusals, such as a full disk, are no bugs and need no traceback.
                bug = None if hasattr(error, "errno") else error
                logger.error("%s failed, and will be retried: %.300s", self._name, error, exc_info=bug)
            backoff_s = min(2 * self.wait_s, MAX_BACKOFF_S) if self._problem else FIRST_BACKOFF_S
            self._problem, self.wait_s = kind, max(backoff_s, self._interval_s)
        return isinstance(error, Exception)


def at_exit(step: Callable[[], object]) -> None:
    """As `atexit.register`, but `end_process` takes this step too."""
    atexit.register(step)
    _last_steps.append(step)


def end_process(name: str, error: BaseException) -> NoReturn:
    """Exit at once, from any thread, so that whatever supervises this process starts a healthy one."""
    try:
        threading.Timer(LAST_WORDS_S, os._exit, [os.EX_SOFTWARE]).start()  # the log may be stalled
        logger.critical("%s failed; exiting", name, exc_info=error)
        for step in reversed(_last_steps):
            step()
    finally:
        os._exit(os.EX_SOFTWARE)


def _task_ended(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        end_process(task.get_name(), error)
