import subprocess
import sys
import time

import psutil
import pytest

from scheduler_bridge.engines.embedded import reaper
from scheduler_bridge.engines.embedded.relay import RankWatch
from scheduler_bridge.errors import EngineDied

PARENT = """
import subprocess, time
from scheduler_bridge.engines.embedded import reaper
reaper.start()
subprocess.Popen(["sh", "-c", "sleep 60 & echo started; wait"])
time.sleep(60)
"""


def test_work_without_output_counts_as_progress():
    watch = RankWatch(stall_timeout_s=10)
    assert all(watch.observe({0: step}, busy=[0], now=step * 9) for step in range(1, 10))
    assert not watch.observe({0: 9}, busy=[0], now=90)


def test_a_working_rank_does_not_hide_a_hung_one():
    watch = RankWatch(stall_timeout_s=10)
    watch.observe({0: 1}, busy=[0, 1], now=0)
    watch.observe({0: 2}, busy=[0, 1], now=9)
    with pytest.raises(EngineDied, match="rank 1 has completed no step for 10 s"):
        watch.observe({0: 3}, busy=[0, 1], now=11)


def test_idle_time_does_not_count_towards_a_hang():
    watch = RankWatch(stall_timeout_s=10)
    for busy, now in [([0], 0), ([], 5), ([0], 500), ([0], 509)]:
        assert not watch.observe({}, busy, now)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_no_descendant_outlives_a_killed_scheduler():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        time.sleep(4 * reaper.POLL_S)
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(descendants) == 3
    deadline = time.monotonic() + 20
    while any(map(alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, descendants))
