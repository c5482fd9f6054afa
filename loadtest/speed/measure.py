"""Taking turns between servers, with a clock on each."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from loadtest.servers import Running, serve
from loadtest.speed.client import Connection
from loadtest.speed.rows import Sample
from loadtest.v4_folder import v4_folder

WARM_UP_ROUNDS = 2
PAUSE_S = 0.02  # so that one side's clean-up is not charged to the next


def forebay(*flags: object) -> AbstractContextManager[Running]:
    """With default settings: the shadow check, metrics and the request log are on."""
    return serve("--model", v4_folder(), "--engine", "sim", *flags)


def cpu_s(server: Running) -> float:
    """All threads of the front end's process, to the nanosecond: Linux's clock for another process."""
    return time.clock_gettime(~server.process.pid << 3 | 2)


class CpuMeter:
    """A front end's CPU time from now on, with the shadow check's apart.

    Each check runs on a short-lived thread of low priority, so its time is what the other threads leave
    of the process's. Call `update` often: a thread's clock is lost when it ends.
    """

    def __init__(self, server: Running) -> None:
        self._server = server
        self._thread_s: dict[str, float] = {}
        self.update()
        self._before = sum(self._thread_s.values()), cpu_s(server)

    def update(self) -> None:
        pid = self._server.process.pid
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if os.getpriority(os.PRIO_PROCESS, int(thread.name)) <= os.getpriority(os.PRIO_PROCESS, pid):
                    self._thread_s[thread.name] = int((thread / "schedstat").read_text().split()[0]) / 1e9

    def read_s(self) -> tuple[float, float]:
        """For serving, and for shadow checks."""
        self.update()
        serving = sum(self._thread_s.values()) - self._before[0]
        return serving, max(0, cpu_s(self._server) - self._before[1] - serving)


def in_turns(count: int, round_number: int) -> Iterator[int]:
    """Each side goes first as often as the others."""
    return ((round_number + offset) % count for offset in range(count))


def interleave(
    servers: Sequence[Running],
    rounds: Iterable[Sequence[bytes]],
    expect: Sequence[int] = (200,),
    *,
    with_cpu: bool = True,
    reconnect: bool = False,
) -> list[Sample]:
    """Each round has one request for each server. The first rounds only warm up."""
    samples = [Sample() for _ in servers]
    meters: list[CpuMeter] = []
    with ExitStack() as stack:
        kept = [] if reconnect else [stack.enter_context(Connection(server.url)) for server in servers]
        for number, requests in enumerate(rounds):
            if number == WARM_UP_ROUNDS and with_cpu:
                meters = [CpuMeter(server) for server in servers]
            for meter in meters:
                meter.update()
            for side in in_turns(len(servers), number):
                time.sleep(PAUSE_S)
                if reconnect:
                    with Connection(servers[side].url) as connection:
                        elapsed = connection.round_trip(requests[side], expect)
                else:
                    elapsed = kept[side].round_trip(requests[side], expect)
                if number >= WARM_UP_ROUNDS:
                    samples[side].values.append(elapsed * 1000)
    for sample, meter in zip(samples, meters, strict=False):
        sample.cpu, shadow_cpu = (each * 1000 / len(sample.values) for each in meter.read_s())
        # The two clocks are read a moment apart, so a server without any check can show a trace.
        sample.shadow_cpu = shadow_cpu if shadow_cpu >= 0.01 * sample.cpu else None
    return samples
