"""Background work is retried, or ends its process."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from loadtest.servers import ROOT
from scheduler_bridge import background
from scheduler_bridge.background import Retries, repeat, repeat_blocking, running

PROGRAM = """
import asyncio, logging, time
from scheduler_bridge.background import start_task, start_thread

async def chore():
    1 / 0

async def main():
    {}
    await asyncio.sleep(60)

asyncio.run(main())
"""
STALL_THE_LOG = "logging.lastResort.emit = lambda record: time.sleep(60)"


@pytest.mark.parametrize(
    ("start", "is_logged"),
    [
        ("start_task(chore())", True),
        ("start_thread('chore', lambda: 1 / 0)", True),
        (f"{STALL_THE_LOG}; start_task(chore())", False),
    ],
)
def test_a_task_or_thread_that_raises_ends_its_process(start, is_logged):
    command = [sys.executable, "-c", PROGRAM.format(start)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=50)
    assert done.returncode == os.EX_SOFTWARE
    assert ("chore failed; exiting" in done.stderr and "ZeroDivisionError" in done.stderr) == is_logged


def test_waits_double_up_to_a_limit_and_a_lasting_fault_is_logged_once(caplog):
    retries, waits = Retries("saving", 0.1), []
    for fails in [True] * 6 + [False, True]:
        with retries:
            if fails:
                raise OSError(28, "No space left on device")
        waits.append(retries.wait_s)
    assert waits == [0.5, 1, 2, 4, 8, 8, 0.1, 0.5]
    assert caplog.text.count("saving failed") == 2 and "Traceback" not in caplog.text


async def test_repeated_work_outlives_its_failures_and_ends_with_its_block(monkeypatch):
    monkeypatch.setattr(background, "FIRST_BACKOFF_S", 0)
    outcomes, succeeded = [ValueError(), OSError()], asyncio.Event()

    async def work():
        if outcomes:
            raise outcomes.pop()
        succeeded.set()

    before = asyncio.all_tasks()
    async with asyncio.timeout(30), running(repeat("working", work, 0)):
        await succeeded.wait()
    assert asyncio.all_tasks() == before


def test_repeated_work_on_a_thread_outlives_its_failures(monkeypatch):
    monkeypatch.setattr(background, "FIRST_BACKOFF_S", 0)
    outcomes, stop = [ValueError(), OSError()], threading.Event()

    def work():
        if outcomes:
            raise outcomes.pop()
        stop.set()

    repeat_blocking("working", work, 0, stop)
    assert not outcomes
