"""What a run measured, and its row in a table."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

HEADER = (
    "| Work | Turns a second | Gain | Hits | First token, p99, s | Longest wait for room, s "
    "| Task, median, s | Task, worst, s |\n|---|---|---|---|---|---|---|---|"
)


class Turn(NamedTuple):
    kind: str
    prompt_tokens: int
    cached_tokens: int
    first_token_s: float


@dataclass
class Result:
    turns: list[Turn] = field(default_factory=list)
    tasks_s: list[float] = field(default_factory=list)
    duration_s: float = 0.0
    longest_held_s: float = 0.0

    @property
    def turns_per_s(self) -> float:
        return len(self.turns) / self.duration_s

    @property
    def hits(self) -> float:
        """Of all prompt tokens, first turns included."""
        return sum(each.cached_tokens for each in self.turns) / sum(each.prompt_tokens for each in self.turns)

    @property
    def first_token_p99_s(self) -> float:
        return float(np.percentile([each.first_token_s for each in self.turns], 99))


def row(work: str, off: Result, on: Result) -> str:
    """Each cell is without admission, and then with it."""
    cells = [
        work,
        f"{off.turns_per_s:.2f} → {on.turns_per_s:.2f}",
        f"{on.turns_per_s / off.turns_per_s:.2f}",
        f"{off.hits:.0%} → {on.hits:.0%}",
        f"{off.first_token_p99_s:.2f} → {on.first_token_p99_s:.2f}",
        f"{on.longest_held_s:.1f}",
        f"{np.median(off.tasks_s):.1f} → {np.median(on.tasks_s):.1f}",
        f"{max(off.tasks_s):.1f} → {max(on.tasks_s):.1f}",
    ]
    return f"| {' | '.join(cells)} |"
