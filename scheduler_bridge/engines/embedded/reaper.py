"""A small process that ends the engine's processes once the scheduler is gone, however it went.

vLLM's do not notice a killed parent, and SGLang's notice only after their imports. Left alone they
would hold the GPUs that the next scheduler needs.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

POLL_S = 0.5
GRACE_S = 3.0


def start() -> None:
    # It runs in a session of its own, so that a signal to the scheduler's process group misses it.
    subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = {process for process in processes if process.is_running()}
    for process in list(found):
        with suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _reap(scheduler_pid: int) -> None:
    # Orphans get a new parent, so they must be known beforehand. psutil never signals a reused pid.
    known: set[psutil.Process] = set()
    while os.getppid() == scheduler_pid:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(scheduler_pid).children(recursive=True)
            known = {process for process in known if process.is_running()}.union(children)
        time.sleep(POLL_S)

    orphans = _with_descendants(known - {psutil.Process()})
    for process in orphans:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(orphans, timeout=GRACE_S)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _reap(int(sys.argv[1]))
