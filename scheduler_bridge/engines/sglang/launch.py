"""SGLang's command line, and what it made of the graph flags."""

from collections.abc import Mapping
from typing import Any

from scheduler_bridge.engines.embedded.arguments import Argument, forwarded, ignored, reasoning_family
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.settings import SchedulerSettings

FLAGS = {
    "model": "--model-path",
    "revision": "--revision",
    "dtype": "--dtype",
    "context_length": "--context-length",
    "max_running_requests": "--max-running-requests",
    "chunked_prefill_size": "--chunked-prefill-size",
    "cuda_graph_prefill_max_context": "--cuda-graph-prefill-max-context",
}
BRIDGE_ARGUMENTS = [
    Argument("--incremental-streaming-output", True, "needed", "remove it: only new ids cross the bridge"),
    Argument("--enable-priority-scheduling", True, "needed", "remove it: requests carry a priority"),
    Argument("--default-priority-value", 0, "preferred"),
    Argument("--schedule-low-priority-values-first", False, "kept", "remove it: higher priorities go first"),
    Argument("--grammar-backend", "xgrammar", "kept", "remove it: constraints are written for xgrammar"),
    Argument("--skip-tokenizer-init", False, "kept", "remove it: constraints need the engine's tokenizer"),
    Argument("--tokenizer-worker-num", 1, "kept", "remove it, and set the gateway's --workers"),
    Argument("--disaggregation-mode", "null", "kept", "remove it: a scheduler both prefills and decodes"),
]
GRAPH_SWITCHES = ("disable_cuda_graph", "disable_prefill_cuda_graph")


def arguments(settings: SchedulerSettings, files: ModelFiles, stated: Mapping[str, Any]) -> list[Argument]:
    on_cpu = stated.get("device") == "cpu"
    wanted = [*forwarded(settings, FLAGS), *BRIDGE_ARGUMENTS]
    # SGLang would otherwise hand over a step's outputs 16 at a time.
    wanted.append(Argument("--batch-notify-size", settings.max_running_requests, "preferred"))
    if on_cpu and settings.dtype == "auto":
        wanted.append(Argument("--dtype", "float32", "preferred"))

    largest_graph = settings.cuda_graph_max_bs_prefill
    remedy = "set Forebay's --cuda-graph-max-bs-prefill instead"
    if largest_graph == 0:
        wanted.append(Argument("--cuda-graph-backend-prefill", "disabled", "needed", remedy))
    elif largest_graph or settings.cuda_graph_prefill_max_context:
        if largest_graph:
            wanted.append(Argument("--cuda-graph-max-bs-prefill", largest_graph, "needed", remedy))
        # Naming a backend would overrule the user's switches.
        if not on_cpu and not any(stated.get(switch) for switch in GRAPH_SWITCHES):
            wanted.append(Argument("--cuda-graph-backend-prefill", "breakable", "preferred"))

    if family := reasoning_family(files):
        wanted.append(Argument("--reasoning-parser", f"deepseek-{family}", "preferred"))
        if family != "r1":
            wanted.append(Argument("--enable-strict-thinking", True, "preferred"))
    return wanted


def graph_max_context(state: Mapping[str, Any], context_length: int) -> int | None:
    """The cap in effect, from the state that a running rank reports."""
    prefill = state["cuda_graph_config"]["prefill"]
    if prefill["backend"] == "disabled" or state["device"] == "cpu":
        return None
    caps: list[int] = [cap for name in ("max_context_size", "max_seq_len") if (cap := prefill.get(name))]
    return min([*caps, context_length])


def notices(settings: SchedulerSettings, cap: int | None) -> list[str]:
    remedies = {
        "cache_tokens": "give SGLang's --max-total-tokens after `--`",
        "indexer": "SGLang has an indexer of its own",
    }
    if cap is not None:
        return [*ignored(settings, remedies), f"SGLang prefills through graphs up to a context of {cap:,}"]
    remedies["cuda_graph_prefill_max_context"] = no_graphs = "this launch builds no prefill graphs"
    if settings.cuda_graph_max_bs_prefill:
        remedies["cuda_graph_max_bs_prefill"] = no_graphs
    return ignored(settings, remedies)
