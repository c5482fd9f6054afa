"""How a check ends, and the table and JSON that show it."""

import textwrap
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, json

WIDTH = 110


class Failed(Exception):
    """The deployment did not do what agents need. `advice` says what to do about it."""

    def __init__(self, found: str, advice: str) -> None:
        super().__init__(found)
        self.advice = advice


class Skipped(Exception):
    """The check does not apply to this deployment."""


class Finding(Struct):
    """What a check that did not fail has seen: a phrase for the table, and its figures for the JSON."""

    text: str
    figures: dict[str, float] = {}
    has_target: bool = True  # if not, it is a measurement that can neither pass nor fail


class Result(Struct):
    name: str
    status: Literal["passed", "failed", "skipped", "measured"]
    found: str
    seconds: float
    advice: str | None = None
    figures: dict[str, float] = {}


class Report(Struct):
    url: str
    model: str
    engine: str | None
    context_length: int
    passed: bool
    warnings: list[str]
    checks: list[Result]


def as_json(report: Report) -> str:
    return json.format(json.encode(report)).decode()


def as_table(report: Report) -> str:
    name_width = max(len(each.name) for each in report.checks)
    lines = []
    for each in report.checks:
        status = "FAILED" if each.status == "failed" else each.status
        head = f"{each.name:{name_width}}  {status:8}  "
        indent = " " * len(head)
        lines += textwrap.wrap(each.found, WIDTH, initial_indent=head, subsequent_indent=indent)
        if each.advice:
            advice = f"To do: {each.advice}"
            lines += textwrap.wrap(
                advice, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
            )
    warnings = [f"Warning: {warning}" for warning in report.warnings]
    return "\n".join([*lines, "", *warnings, _summary(report.checks)])


def _summary(results: Sequence[Result]) -> str:
    statuses = [each.status for each in results]
    return ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped")) + "."
