"""vLLM's command line."""

from collections.abc import Mapping
from typing import Any

from scheduler_bridge.engines.embedded.arguments import (
    Argument,
    forwarded,
    ignored,
    rank_slots,
    reasoning_family,
)
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.settings import SchedulerSettings

FLAGS = {
    "model": "--model",
    "revision": "--revision",
    "dtype": "--dtype",
    "context_length": "--max-model-len",
    "chunked_prefill_size": "--max-num-batched-tokens",
}
ALL_RANKS = "remove it: the gateway balances the ranks of one scheduler"
BRIDGE_ARGUMENTS = [
    Argument("--logprobs-mode", "raw_logprobs", "kept", "remove it: logprobs are the model's own"),
    Argument("--skip-tokenizer-init", False, "kept", "remove it: constraints need the engine's tokenizer"),
    Argument("--node-rank", 0, "kept", "start the other nodes with `vllm serve --headless`"),
    Argument("--headless", False, "kept", "start the other nodes with `vllm serve --headless` alone"),
    Argument("--data-parallel-rank", None, "kept", ALL_RANKS),
    Argument("--data-parallel-external-lb", False, "kept", ALL_RANKS),
    Argument("--data-parallel-hybrid-lb", False, "kept", ALL_RANKS),
]
IGNORED = {
    "cuda_graph_prefill_max_context": "vLLM's graphs have no cap on the context",
    "cuda_graph_max_bs_prefill": "give vLLM's --max-cudagraph-capture-size after `--`",
    "cache_tokens": "give vLLM's --kv-cache-memory-bytes after `--`",
    "indexer": "vLLM has an indexer of its own",
}


def arguments(
    settings: SchedulerSettings, files: ModelFiles, stated: Mapping[str, Any], *, on_cpu: bool
) -> list[Argument]:
    wanted = [*forwarded(settings, FLAGS), *BRIDGE_ARGUMENTS]
    wanted.append(rank_slots(settings, "--max-num-seqs", stated.get("data_parallel_size", 1)))
    if (
        files.config.get("model_type") != "deepseek_v41"
    ):  # priorities would turn off a shortcut in its prefill
        wanted.append(Argument("--scheduling-policy", "priority", "preferred"))
    if on_cpu and settings.dtype == "auto":
        wanted.append(Argument("--dtype", "float32", "preferred"))
    if family := reasoning_family(files):
        wanted.append(Argument("--reasoning-parser", f"deepseek_{family}", "preferred"))
    return wanted


def notices(settings: SchedulerSettings) -> list[str]:
    return ignored(settings, IGNORED)
