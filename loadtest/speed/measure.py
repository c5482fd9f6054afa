"""Taking turns between servers, and the rows that come of it."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from loadtest.servers import Running, serve
from loadtest.speed.client import Connection
from loadtest.v4_folder import v4_folder

WARM_UP_ROUNDS = 2
PAUSE_S = 0.02  # so that one side's clean-up is not charged to the next


def forebay(*flags: object) -> AbstractContextManager[Running]:
    """With default settings: the shadow check, metrics and the request log are on."""
    return serve("--model", v4_folder(), "--engine", "sim", *flags)


def cpu_s(server: Running) -> float:
    """All threads of the front end's process, to the nanosecond: Linux's clock for another process."""
    return time.clock_gettime(~server.process.pid << 3 | 2)


@dataclass
class Sample:
    values: list[float] = field(default_factory=list)
    unit: str = "ms"
    cpu_ms: float | None = None  # the mean for one request, background work included

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        text = f"{_figure(self.median)} {self.unit}"
        if len(self.values) > 2:
            low, _, high = statistics.quantiles(self.values, method="inclusive")
            text += f" ({_figure(low)} to {_figure(high)})"
        return text if self.cpu_ms is None else f"{text}, CPU {_figure(self.cpu_ms)}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


class Row(NamedTuple):
    work: str
    ours: Sample
    other: Sample
    result: float
    target: float
    at_least: bool
    suffix: str = "x"

    def __str__(self) -> str:
        is_met = self.result >= self.target if self.at_least else self.result <= self.target
        target = (
            f"{'≥' if self.at_least else '≤'} {self.target:g}{self.suffix}{'' if is_met else ', **missed**'}"
        )
        return (
            f"| {self.work} | {self.ours} | {self.other} | {_figure(self.result)}{self.suffix} | {target} |"
        )


def speed_up(work: str, ours: Sample, other: Sample, target: float) -> Row:
    return Row(work, ours, other, other.median / ours.median, target, at_least=True)


def cost(work: str, ours: Sample, other: Sample, target: float) -> Row:
    return Row(work, ours, other, ours.median / other.median, target, at_least=False)


def in_turns(count: int, round_number: int) -> Iterator[int]:
    """Each side goes first as often as the others."""
    return ((round_number + offset) % count for offset in range(count))


def interleave(
    servers: Sequence[Running], rounds: Iterable[Sequence[bytes]], expect: Sequence[int] = (200,)
) -> list[Sample]:
    """Each round has one request for each server. The first rounds only warm up."""
    samples = [Sample() for _ in servers]
    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(server.url)) for server in servers]
        for number, requests in enumerate(rounds):
            if number == WARM_UP_ROUNDS:
                cpu_before = [cpu_s(server) for server in servers]
            for side in in_turns(len(servers), number):
                time.sleep(PAUSE_S)
                elapsed = connections[side].round_trip(requests[side], expect)
                if number >= WARM_UP_ROUNDS:
                    samples[side].values.append(elapsed * 1000)
    for server, sample, before in zip(servers, samples, cpu_before, strict=True):
        if servers.count(server) == 1:
            sample.cpu_ms = (cpu_s(server) - before) * 1000 / len(sample.values)
    return samples
