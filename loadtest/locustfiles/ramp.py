"""How many agents can this serve? Doubles them until first tokens come too late, then narrows that down."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from locust import LoadTestShape, events
from locust.runners import LocalRunner

from loadtest.locustfiles.agents import ChatAgent, MessagesAgent, ResponsesAgent
from loadtest.locustfiles.report import seconds
from loadtest.locustfiles.tally import RESULTS, Step, Tally

__all__ = ["ChatAgent", "MessagesAgent", "Ramp", "ResponsesAgent"]

PRECISION = 0.1
SPAWN_RATE = 50  # agents a second
MAX_SETTLING_STEPS = 5  # as a multiple of --step-s


def most_that_kept_up(steps: Sequence[Step]) -> int:
    return max((step.agents for step in steps if step.kept_up), default=0)


def next_agents(steps: Sequence[Step], first: int, most: int) -> int | None:
    """The number to try next, or None once the answer is known to within `PRECISION`."""
    good = most_that_kept_up(steps)
    bad = min((step.agents for step in steps if not step.kept_up), default=None)
    if bad is None:
        return None if good >= most else min(most, 2 * good or first)
    return (good + bad) // 2 if bad - good > max(1, PRECISION * good) else None


def verdict(steps: Sequence[Step], options: Any, is_over: bool) -> str:
    good = most_that_kept_up(steps)
    promise = f"{options.percentile:g}% of first tokens within {seconds(options.first_token_s)}"
    if not good:
        return f"Not even {min(step.agents for step in steps)} at once had {promise}."
    bound = "At most" if is_over and not all(step.kept_up for step in steps) else "At least"
    return f"{bound} {good} {'agents have' if good > 1 else 'agent has'} {promise}."


class Ramp(LoadTestShape):
    """Each step waits until its agents have joined, and then measures for `--step-s`."""

    def reset_time(self) -> None:
        super().reset_time()  # type: ignore[no-untyped-call]
        RESULTS.steps = []  # the first tick comes before `test_start`, and must not go on from the last ramp
        self._agents: int | None = None
        self._is_settling = True

    def tick(self) -> tuple[int, float] | None:
        assert self.runner
        options: Any = self.runner.environment.parsed_options
        now = time.monotonic()
        if self._agents is None:
            self._begin_step(options)
        elif self._is_settling:
            waited_s = now - RESULTS.tally.started
            has_settled = len(RESULTS.warm_agents) == self._agents and waited_s > options.step_s / 4
            if has_settled or waited_s > MAX_SETTLING_STEPS * options.step_s:
                self._is_settling, RESULTS.tally = False, Tally()
        elif now - RESULTS.tally.started >= options.step_s:
            self._end_step(self._agents, options, now)
            self._begin_step(options)
            RESULTS.verdict = verdict(RESULTS.steps, options, is_over=self._agents is None)
        return None if self._agents is None else (self._agents, SPAWN_RATE)

    def _begin_step(self, options: Any) -> None:
        self._agents = next_agents(RESULTS.steps, options.first_agents, options.max_agents)
        self._is_settling, RESULTS.tally = True, Tally()

    def _end_step(self, agents: int, options: Any, now: float) -> None:
        tally, target_s = RESULTS.tally, options.first_token_s
        tally.ended = now
        # A server that is badly behind answers few requests, so those that still wait must count too.
        tally.first_token_s += [now - at for at in RESULTS.waiting_since.values() if now - at > target_s]
        kept_up = tally.first_token_percentile_s(options.percentile) <= target_s
        RESULTS.steps.append(Step(agents, tally, kept_up))


def _add_options(parser: Any) -> None:
    add = parser.add_argument  # locust's page converts what is typed to the type of the default
    add("--first-token-s", type=float, default=5.0, help="The time to the first token that must be kept")
    add("--step-s", type=float, default=60.0, help="How long each number of agents is measured")
    add("--first-agents", type=int, default=3, help="Where the ramp begins")
    add("--max-agents", type=int, default=1024, help="Where it ends at the latest")
    add("--chart", default="", help="A file for the chart, .svg or .png", include_in_web_ui=False)


def _check_options(environment: Any, **_: Any) -> None:
    if not isinstance(environment.runner, LocalRunner):
        sys.exit("ramp.py runs in one process: leave out --processes, --master and --worker")
    for name in ("first_token_s", "step_s", "first_agents", "max_agents"):
        if getattr(environment.parsed_options, name) <= 0:
            sys.exit(f"--{name.replace('_', '-')} must be above 0")


_hooks: Any = events
_hooks.init_command_line_parser.add_listener(_add_options)
_hooks.init.add_listener(_check_options)
