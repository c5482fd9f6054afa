"""The scheduler that `forebay serve` starts. It is apart so that its process loads no gateway."""

from collections.abc import Callable

from scheduler_bridge.server import process
from scheduler_bridge.settings import SchedulerSettings


def run_scheduler(settings: SchedulerSettings, address: str, on_ready: Callable[[], None]) -> None:
    process.run(settings, address, lambda _: on_ready())
