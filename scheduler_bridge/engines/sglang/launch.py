"""SGLang's command line, and the notices about it."""

from collections.abc import Mapping
from typing import Any

from scheduler_bridge.engines.embedded.arguments import (
    Argument,
    forwarded,
    ignored,
    rank_slots,
    reasoning_family,
    server_notices,
)
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.settings import SchedulerSettings

FLAGS = {
    "model": "--model-path",
    "revision": "--revision",
    "dtype": "--dtype",
    "context_length": "--context-length",
    "chunked_prefill_size": "--chunked-prefill-size",
    "cuda_graph_prefill_max_context": "--cuda-graph-prefill-max-context",
}
BRIDGE_ARGUMENTS = [
    Argument("--incremental-streaming-output", True, "needed", "remove it: only new ids cross the bridge"),
    Argument("--enable-metrics", True, "preferred"),
    Argument("--grammar-backend", "xgrammar", "kept", "remove it: constraints are written for xgrammar"),
    Argument("--skip-tokenizer-init", False, "kept", "remove it: constraints need the engine's tokenizer"),
    Argument("--tokenizer-worker-num", 1, "overruled", "the gateway tokenizes, so set its --workers"),
    Argument("--disaggregation-mode", "null", "kept", "remove it: a scheduler both prefills and decodes"),
]
GRAPH_BLOCKERS = ("disable_prefill_cuda_graph", "enable_two_batch_overlap", "enable_prefill_cp")
SIZES_WITHOUT_GRAPHS = ("pp_size", "dcp_size", "attn_cp_size")
PRIORITIES = [
    Argument("--enable-priority-scheduling", True, "preferred"),
    Argument("--default-priority-value", 0, "preferred"),
]
SERVER_OPTIONS = (
    "host",
    "port",
    "api_key",
    "admin_api_key",
    "served_model_name",
    "chat_template",
    "completion_template",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "tool_server",
    "sampling_defaults",
    "enable_cache_report",
    "ssl_keyfile",
    "ssl_certfile",
    "ssl_ca_certs",
    "fastapi_root_path",
    "grpc_mode",
    "grpc_port",
    "warmups",
)
BREAKABLE_A2A_BACKENDS = (
    "none",
    "deepep",
    "deepep_v2",
    "megamoe",
    "flashinfer_nvlink_one_sided",
    "flashinfer_megamoe",
)


def arguments(settings: SchedulerSettings, files: ModelFiles, stated: Mapping[str, Any]) -> list[Argument]:
    on_cpu = stated.get("device") == "cpu"
    wanted = [*forwarded(settings, FLAGS), *BRIDGE_ARGUMENTS]
    # SGLang shares this limit out among the ranks of DP attention, but not among whole replicas.
    wanted.append(rank_slots(settings, "--max-running-requests", stated.get("dp_size", 1)))
    if "schedule_policy" not in stated:  # SGLang refuses priorities beside some policies
        wanted += PRIORITIES
    # SGLang would otherwise hand over a step's outputs 16 at a time.
    wanted.append(Argument("--batch-notify-size", settings.max_running_requests, "preferred"))
    if on_cpu and settings.dtype == "auto":
        wanted.append(Argument("--dtype", "float32", "preferred"))

    largest_graph = settings.cuda_graph_max_bs_prefill
    remedy = "set Forebay's --cuda-graph-max-bs-prefill instead"
    if largest_graph == 0:
        wanted.append(Argument("--cuda-graph-backend-prefill", "disabled", "needed", remedy))
    else:
        if largest_graph:
            wanted.append(Argument("--cuda-graph-max-bs-prefill", largest_graph, "needed", remedy))
        # SGLang turns V4's prefill graphs off, as they run out of memory without a cap. Naming the
        # backend turns them on, but also skips all of its other rules for turning them off.
        if settings.cuda_graph_prefill_max_context and _is_v4(files) and _allows_graphs(stated):
            wanted.append(Argument("--cuda-graph-backend-prefill", "breakable", "preferred"))

    if family := reasoning_family(files):
        wanted.append(Argument("--reasoning-parser", f"deepseek-{family}", "preferred"))
        if family != "r1":
            wanted.append(Argument("--enable-strict-thinking", True, "preferred"))
    return wanted


def _is_v4(files: ModelFiles) -> bool:
    return files.config.get("model_type") in ("deepseek_v4", "deepseek_v41")


def _allows_graphs(stated: Mapping[str, Any]) -> bool:
    """The user's switches, and those rules of SGLang's that a cap does not answer."""
    return (
        stated.get("device") != "cpu"
        and not any(stated.get(option) for option in GRAPH_BLOCKERS)
        and all(stated.get(option, 1) == 1 for option in SIZES_WITHOUT_GRAPHS)
        and stated.get("moe_a2a_backend", "none") in BREAKABLE_A2A_BACKENDS
    )


def launch_notices(settings: SchedulerSettings, files: ModelFiles, stated: Mapping[str, Any]) -> list[str]:
    """What is worth knowing before the weights load."""
    # The other nodes of a launch answer health checks at --host and --port.
    unread = [] if stated.get("node_rank") else [option for option in SERVER_OPTIONS if option in stated]
    found = server_notices("SGLang", unread)
    has_cap = settings.cuda_graph_prefill_max_context or stated.get("cuda_graph_prefill_max_context")
    if stated.get("cuda_graph_backend_prefill") == "breakable" and _is_v4(files) and not has_cap:
        found.append(
            "warning: DeepSeek V4's prefill graphs can run out of memory without a cap; "
            "set --cuda-graph-prefill-max-context"
        )
    return found


def notices(settings: SchedulerSettings, cap: int | None) -> list[str]:
    """What became of Forebay's flags, given the graph cap in effect."""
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
