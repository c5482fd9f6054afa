"""The scheduler that `forebay serve` starts. It is apart so that its process loads no gateway."""

import os
from collections.abc import Callable

from scheduler_bridge.server import process
from scheduler_bridge.settings import SchedulerSettings


def run_scheduler(settings: SchedulerSettings, address: str, on_ready: Callable[[], None]) -> None:
    # It is the workers' folder. SGLang and vLLM read the same variable, and would write into it.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    process.run(settings, address, lambda _: on_ready())
