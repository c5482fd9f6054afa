"""Our own engine, for a CPU or one GPU. docs/builtin.md explains it."""

import sys
from typing import Any

import torch

from scheduler_bridge.engines.builtin import causal, v4
from scheduler_bridge.engines.builtin.checkpoint import choose_dtype, load_checkpoint
from scheduler_bridge.engines.builtin.engine import BuiltinEngine
from scheduler_bridge.engines.builtin.model import Model
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import fetch
from scheduler_bridge.protocol import EngineInfo
from scheduler_bridge.settings import SchedulerSettings

CAPABILITIES = frozenset({"constraints", "thinking_budget", "exact_resume", "prompt_logprobs", "zero_tokens"})
TYPICAL_REQUEST_TOKENS = 32768


@torch.inference_mode()
def load(settings: SchedulerSettings) -> BuiltinEngine:
    files = fetch(settings.model, settings.revision)
    context_length = settings.context_length or files.context_length
    if context_length > files.context_length:
        raise StartupError(
            f"--context-length {context_length} is more than the model's {files.context_length}; lower it"
        )
    v4.check_cap(settings, context_length)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = choose_dtype(settings, device)
    family = v4 if files.config.get("model_type") == "deepseek_v4" else causal
    try:
        model: Model = family.load(settings, load_checkpoint(settings, files, device, dtype), context_length)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory while starting; lower --chunked-prefill-size, "
            "--cuda-graph-max-bs-prefill or --cache-tokens, or use --engine sglang"
        ) from error

    for line in _summary(settings, model):
        print(f"builtin: {line}", file=sys.stderr)
    info = EngineInfo(
        engine="builtin",
        context_length=model.capacity.context_length,
        max_prompt_tokens=model.capacity.context_length - 1,
        vocab_size=files.vocab_size,
        graph_max_context=model.graphs.max_context if model.graphs else None,
        capabilities=CAPABILITIES,
        details=_details(settings, model, device, dtype),
    )
    return BuiltinEngine(model, files, device, info)


def _summary(settings: SchedulerSettings, model: Model) -> list[str]:
    capacity = model.capacity
    lengths = {capacity.context_length, min(capacity.context_length, TYPICAL_REQUEST_TOKENS)}
    fits = " or ".join(
        f"{min(capacity.pages // -(-length // capacity.page_tokens), capacity.slots)} of {length:,} tokens"
        for length in sorted(lengths, reverse=True)
    )
    lines = [f"the cache holds {capacity.cache_tokens:,} tokens; requests that fit at once: {fits}"]
    if graphs := model.graphs:
        lines.append(
            f"{len(graphs.buckets)} prefill graphs cover steps of up to {max(graphs.buckets):,} tokens and "
            f"contexts of up to {graphs.max_context:,}, in {graphs.memory_bytes / 2**20:,.0f} MiB"
        )
    elif settings.cuda_graph_max_bs_prefill or settings.cuda_graph_prefill_max_context:
        lines.append("the --cuda-graph flags have no effect here: every step runs eagerly")
    return lines


def _details(
    settings: SchedulerSettings, model: Model, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    details: dict[str, Any] = {
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "cache_tokens": model.capacity.cache_tokens,
        "page_tokens": model.capacity.page_tokens,
        "max_batch_requests": model.capacity.slots,
        "chunked_prefill_size": model.capacity.step_tokens,
    }
    if graphs := model.graphs:
        details |= {
            "indexer": settings.indexer,
            "graph_buckets": list(graphs.buckets),
            "capture_memory_bytes": graphs.memory_bytes,
        }
    return details
