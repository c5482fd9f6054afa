"""What a running SGLang says of itself. It says the same in process and over HTTP."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client.metrics_core import Metric

from scheduler_bridge.engines.embedded.outputs import CAPABILITIES
from scheduler_bridge.protocol import EngineInfo, EngineStats

GRAPH_PASSES = "sglang:cuda_graph_passes_total"
SHOWN = ("dtype", "tp_size", "chunked_prefill_size", "reasoning_parser")


class State:
    """SGLang's server info: its limits, and its arguments as it has resolved them."""

    def __init__(self, server_info: Mapping[str, Any]) -> None:
        self._info = server_info
        self._ranks: Sequence[Mapping[str, Any]] = server_info["internal_states"]
        self.arguments = arguments = self._ranks[0]
        self.slots: int = sum(rank["effective_max_running_requests_per_dp"] for rank in self._ranks)
        self.speculates = bool(arguments["speculative_algorithm"])
        self.has_xgrammar = (
            arguments["grammar_backend"] == "xgrammar" and not arguments["skip_tokenizer_init"]
        )
        self.strict_parser: str | None = (
            arguments["reasoning_parser"] if arguments["enable_strict_thinking"] else None
        )
        # What turns our priority into SGLang's; 0 if it schedules without any.
        self.priority_sign = 0
        if arguments["enable_priority_scheduling"]:
            self.priority_sign = -1 if arguments["schedule_low_priority_values_first"] else 1

    @property
    def image_limit(self) -> int | None:
        """On the images of one request. A server that leaves encoding to others can take none from us."""
        if self.arguments.get("language_only"):
            return 0
        limits: Mapping[str, int] = self.arguments.get("limit_mm_data_per_request") or {}
        return limits.get("image")

    @property
    def most_reserved_tokens(self) -> int:
        """Some kinds of speculation keep their drafts inside the context."""
        if not self.speculates:
            return 0
        arguments = self.arguments
        tree = (arguments["speculative_eagle_topk"] or 0) * (arguments["speculative_num_steps"] or 0)
        drafts = arguments["speculative_num_draft_tokens"], arguments.get("max_speculative_num_draft_tokens")
        return max([tree, *filter(None, drafts)])

    @property
    def host_cache_ratio(self) -> float:
        """0 without a tier in host memory, and for one that is sized in bytes or only stages transfers."""
        get = self.arguments.get
        has_tier = get("enable_hierarchical_cache") and get("hicache_host_memory_mode") != "buffer_only"
        return float(get("hicache_ratio") or 0) if has_tier and not get("hicache_size") else 0.0

    def describe(self, vocab_size: int, reserved_tokens: int, capabilities: Iterable[str]) -> EngineInfo:
        context_length = self._info["max_req_len"] - reserved_tokens
        return EngineInfo(
            engine="sglang",
            context_length=context_length,
            max_prompt_tokens=min(self._info["max_req_input_len"], context_length - 1),
            vocab_size=vocab_size,
            ranks=len(self._ranks),
            graph_max_context=graph_max_context(self.arguments, context_length),
            step_timeout_s=self.arguments["watchdog_timeout"],
            host_cache_ratio=self.host_cache_ratio,
            capabilities=CAPABILITIES.union(capabilities, ["constraints"] if self.has_xgrammar else []),
            details={
                "version": self._info["version"],
                "prefill_graph_memory_gb": float(self.arguments["memory_usage"]["graph"]["prefill"]),
                **{name: self.arguments[name] for name in SHOWN},
            },
        )


def graph_max_context(arguments: Mapping[str, Any], context_length: int) -> int | None:
    """The cap in effect."""
    prefill = arguments["cuda_graph_config"]["prefill"]
    if prefill["backend"] == "disabled" or arguments["device"] == "cpu":
        return None
    caps: list[int] = [cap for cap in (prefill.get("max_context_size"), prefill.get("max_seq_len")) if cap]
    return min([*caps, context_length])


def prefill_steps(metrics: Iterable[Metric]) -> tuple[int, int]:
    """How many ran through a graph, and how many eagerly."""
    # Each GPU of a rank may report the same steps.
    by_rank: dict[tuple[str, str | None], float] = {}
    for sample in (sample for metric in metrics for sample in metric.samples if sample.name == GRAPH_PASSES):
        key = sample.labels["mode"], sample.labels.get("dp_rank")
        by_rank[key] = max(sample.value, by_rank.get(key, 0))
    by_mode: Counter[str] = Counter()
    for (mode, _), steps in by_rank.items():
        by_mode[mode] += int(steps)
    return by_mode["prefill_cuda_graph"], by_mode["prefill_none"]


def read_loads(
    loads: Sequence[Mapping[str, Any]], preemptions: int, prefill: tuple[int, int]
) -> tuple[EngineStats, Mapping[int, int]]:
    """The stats, and the steps of each rank."""
    stats = EngineStats(
        cache_used_tokens=sum(load["num_used_tokens"] for load in loads),
        cache_capacity_tokens=sum(load["max_total_num_tokens"] for load in loads),
        preemptions=preemptions,
        graph_prefill_steps=prefill[0],
        eager_prefill_steps=prefill[1],
    )
    return stats, {
        load["dp_rank"]: load["total_prefill_steps"] + int((load["decode_moments"] or [0])[0])
        for load in loads
    }
