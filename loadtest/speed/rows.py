"""Measured values, and the table rows that compare them."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Sample:
    values: list[float] = field(default_factory=list)
    unit: str = "ms"
    cpu: float | None = None  # the mean for one request, in the same unit
    shadow_cpu: float | None = None  # likewise, of the shadow check, which `cpu` leaves out

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def total(self) -> "Sample":
        """Of all requests together."""
        count = len(self.values)
        cpu, shadow_cpu = (each and each * count for each in (self.cpu, self.shadow_cpu))
        return Sample([sum(self.values)], self.unit, cpu, shadow_cpu)

    def __str__(self) -> str:
        text = f"{_figure(self.median)} {self.unit}"
        if len(self.values) > 2:
            low, _, high = statistics.quantiles(self.values, method="inclusive")
            text += f" ({_figure(low)} to {_figure(high)})"
        if self.cpu is not None:
            text += f", CPU {_figure(self.cpu)}"
        if self.shadow_cpu is not None:
            text += f", shadow {_figure(self.shadow_cpu)}"
        return text


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


class Row(NamedTuple):
    work: str
    ours: Sample
    other: Sample | None
    result: float
    target: float | None
    at_least: bool
    suffix: str = "x"

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.result >= self.target if self.at_least else self.result <= self.target

    def against_target(self) -> str:
        bound = f"{'at least' if self.at_least else 'at most'} {self.target:g}{self.suffix}"
        return f"{self.work}: {_figure(self.result)}{self.suffix}, for a target of {bound}"

    def __str__(self) -> str:
        return f"| {self.work} | {self.ours} | {self.other or ''} | {_figure(self.result)}{self.suffix} |"


def speed_up(work: str, ours: Sample, other: Sample, target: float | None) -> Row:
    return Row(work, ours, other, other.median / ours.median, target, at_least=True)


def cost(work: str, ours: Sample, other: Sample, target: float | None) -> Row:
    return Row(work, ours, other, ours.median / other.median, target, at_least=False)
