"""The scheduler that `forebay serve` starts. It is apart so that its process loads no gateway."""

import os
from collections.abc import Callable

from scheduler_bridge.server import process
from scheduler_bridge.settings import SchedulerSettings


def run_scheduler(settings: SchedulerSettings, address: str, on_ready: Callable[[], None]) -> None:
    # This names the folder of the workers' metrics. SGLang and vLLM read it too, and would write there.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    process.run(settings, address, lambda _: on_ready())
