"""Who sends what, and when. Sizes are parts of the cache, and times are multiples of the time to fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

AGENTS_THAT_FIT = 6


@dataclass(frozen=True)
class Scale:
    """An engine, as far as a workload depends on it."""

    cache_tokens: int
    prefill_tokens_per_s: float
    step_s: float
    reply_tokens: int
    turns: int  # of an agent's task

    @property
    def fill_s(self) -> float:
        return self.cache_tokens / self.prefill_tokens_per_s


@dataclass(frozen=True)
class Task:
    """One conversation. Each prompt is the one before it, its reply, and new text."""

    kind: str
    start_s: float
    new_tokens: list[int]  # in each turn, the first one's system prompt aside
    pauses_s: list[float]  # before each later turn
    key: str = ""
    priority: int = 0


def system_tokens(scale: Scale) -> int:
    """Every conversation begins with the same ones."""
    return scale.cache_tokens // 64


def _mean_tokens(scale: Scale) -> float:
    return (scale.cache_tokens - system_tokens(scale)) / AGENTS_THAT_FIT


def agents(count: int, scale: Scale, seed: int = 0, pause_fills: float = 0.04) -> list[Task]:
    """Each grows from 80% to 120% of a sixth of the cache, give or take a fifth."""
    random, tasks = np.random.default_rng([seed, 1]), []
    for _ in range(count):
        tokens = _mean_tokens(scale) * random.uniform(0.8, 1.2)
        result_tokens = max(1, 0.4 * tokens / scale.turns - scale.reply_tokens)
        results = 1 + random.exponential(result_tokens, scale.turns - 1).astype(int)
        pauses_s = random.exponential(pause_fills * scale.fill_s, scale.turns - 1).tolist()
        start_s = random.uniform(0, count / AGENTS_THAT_FIT) * scale.fill_s
        tasks.append(Task("agent", start_s, [int(0.8 * tokens), *results.tolist()], pauses_s))
    return tasks


def people(count: int, scale: Scale, seed: int = 0) -> list[Task]:
    """They pause for 3 to 8 fills: minutes, on a GPU that takes 40 s to fill its cache."""
    random, tokens = np.random.default_rng([seed, 2]), _mean_tokens(scale)
    return [
        Task(
            "person",
            random.uniform(0, 6) * scale.fill_s,
            [int(tokens * random.uniform(0.5, 1)), *[int(tokens / 100)] * 3],
            (random.uniform(3, 8, 3) * scale.fill_s).tolist(),
        )
        for _ in range(count)
    ]


def one_offs(count: int, scale: Scale, seed: int = 0, within_fills: float = 12) -> list[Task]:
    random = np.random.default_rng([seed, 3])
    starts_s = random.uniform(0, within_fills * scale.fill_s, count).tolist()
    return [Task("one-off", at, [int(_mean_tokens(scale) * random.uniform(0.1, 1))], []) for at in starts_s]


def mix(scale: Scale, seed: int = 0) -> list[Task]:
    return [*agents(3, scale, seed, 0.3), *people(10, scale, seed), *one_offs(40, scale, seed, 18)]


# Traffic that admission must leave alone.
GOOD: dict[str, Callable[[Scale], list[Task]]] = {
    "4 agents, which fit": partial(agents, 4),
    "24 people who pause": partial(people, 24),
    "80 one-off requests": partial(one_offs, 80),
    "A mix: 3 agents, 10 people, 40 one-offs": mix,
}
