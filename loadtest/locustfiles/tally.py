"""What the users of a run, or of one step of a ramp, have seen on all APIs together."""

import math
import time
from dataclasses import dataclass, field


@dataclass
class Tally:
    first_token_s: list[float] = field(default_factory=list)  # infinite for a request that failed
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    replies: int = 0
    failures: int = 0
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None

    def add(self, other: "Tally") -> None:
        self.first_token_s += other.first_token_s
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.replies += other.replies
        self.failures += other.failures

    def first_token_percentile_s(self, percentile: float) -> float:
        """By nearest rank. Without any request it is infinite, so that silence never passes for speed."""
        times = sorted(self.first_token_s)
        return times[math.ceil(len(times) * percentile / 100) - 1] if times else math.inf

    @property
    def cache_hits(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    def per_second(self, count: int) -> float:
        return count / ((self.ended or time.monotonic()) - self.started)


@dataclass
class Step:
    """One number of agents that a ramp has tried."""

    agents: int
    tally: Tally
    kept_up: bool


@dataclass
class Results:
    """All that a locust process has measured."""

    tally: Tally = field(default_factory=Tally)
    waiting_since: dict[object, float] = field(default_factory=dict)  # by user, until its first token
    warm_agents: set[object] = field(default_factory=set)  # those whose joining request is over
    steps: list[Step] = field(default_factory=list)
    verdict: str = ""


RESULTS = Results()
