"""Counts vLLM's steps, from the statistics that it hands to a logger after each."""

from collections import Counter
from typing import TYPE_CHECKING

from scheduler_bridge.protocol import EngineStats

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats


class StepCounter:
    """vLLM calls `record` in the task that hands out all tokens, so an exception there would end the engine.

    Its statistics are declared unstable. A failure to read them is kept, and raised by `stats` instead.
    """

    def __init__(self) -> None:
        self.steps: Counter[int] = Counter()  # by rank
        self.most_decode_tokens = 0  # in one step; a larger step must hold part of a prompt
        self._cache_usage: dict[int, float] = {}
        self._preemptions = 0
        self._prefill_steps: Counter[bool] = Counter()  # by whether a graph ran
        self._failure: Exception | None = None

    def record(
        self, scheduler: "SchedulerStats | None", iteration: "IterationStats | None", rank: int
    ) -> None:
        try:
            if scheduler:
                self._record(scheduler, iteration, rank)
                self._failure = None
        except Exception as error:
            self._failure = error

    def _record(self, scheduler: "SchedulerStats", iteration: "IterationStats | None", rank: int) -> None:
        self._cache_usage[rank] = scheduler.kv_cache_usage
        # A rank also steps while all of its requests wait, which is no progress.
        self.steps[rank] += bool(scheduler.num_running_reqs)
        if iteration and hasattr(iteration, "num_preempted_reqs"):  # before 0.35
            self._preemptions += iteration.num_preempted_reqs
        elif hasattr(scheduler, "num_preempted_reqs"):
            self._preemptions += scheduler.num_preempted_reqs
        if graph := scheduler.cudagraph_stats:  # under --cudagraph-metrics
            ends_a_prompt = iteration is not None and iteration.prompt_token_stats.computed > 0
            if ends_a_prompt or graph.num_unpadded_tokens > self.most_decode_tokens:
                self._prefill_steps[not graph.runtime_mode.endswith("NONE")] += 1

    def stats(self, ranks: int, rank_cache_tokens: int) -> EngineStats:
        if self._failure:
            raise RuntimeError(f"vLLM's statistics are not as expected: {self._failure!r}")
        return EngineStats(
            cache_used_tokens=round(sum(self._cache_usage.values()) * rank_cache_tokens),
            cache_capacity_tokens=ranks * rank_cache_tokens,
            preemptions=self._preemptions,
            graph_prefill_steps=self._prefill_steps[True],
            eager_prefill_steps=self._prefill_steps[False],
        )
