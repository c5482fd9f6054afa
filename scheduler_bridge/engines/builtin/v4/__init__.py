"""The DeepSeek V4 architecture on transformers' weights, with prefill graphs."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from scheduler_bridge.engines.builtin import memory
from scheduler_bridge.engines.builtin.checkpoint import unsupported
from scheduler_bridge.engines.builtin.model import Capacity
from scheduler_bridge.engines.builtin.v4 import ops
from scheduler_bridge.engines.builtin.v4.cache import C4, PAGES_PER_SNAPSHOT, Cache, page_tokens
from scheduler_bridge.engines.builtin.v4.indexer import Indexer, new_scratch
from scheduler_bridge.engines.builtin.v4.network import forward
from scheduler_bridge.engines.builtin.v4.runner import Runner, bucket_sizes
from scheduler_bridge.engines.builtin.v4.weights import Weights
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings

STEP_TOKENS = {"cuda": 8192, "cpu": 512}
MAX_SLOTS = 32  # a graph's work and memory grow with the sequences that it may hold
FRAGMENTATION = 2.0  # a pool's size over its peak of live tensors; a prototype's was 1.8 on an H200
REQUIRED = {"scoring_func": "sqrtsoftplus", "hidden_act": "silu", "mlp_bias": False}
KERNEL_SIZES = ("num_attention_heads", "head_dim", "index_n_heads", "index_head_dim", "index_topk")


def check_cap(settings: SchedulerSettings, context_length: int) -> int:
    cap = settings.cuda_graph_prefill_max_context
    if cap is not None and not 0 < cap <= context_length:
        raise StartupError(
            f"--cuda-graph-prefill-max-context is {cap}; give 1 to the context length, {context_length}"
        )
    return cap or context_length


def load(settings: SchedulerSettings, source: Any, context_length: int) -> Runner:
    config, device = source.config, source.device
    for field, value in REQUIRED.items():
        if getattr(config, field) != value:
            raise unsupported(settings, f"its {field} is {getattr(config, field)!r}, not {value!r}")
    rotary = source.model.rotary_emb
    if (rotary.main_attention_scaling, rotary.compress_attention_scaling) != (1, 1):
        raise unsupported(settings, "its RoPE has an attention factor")
    weights = Weights(source, source.lm_head.weight.dtype)
    backend = choose_backend(config, device)

    largest = settings.cuda_graph_max_bs_prefill
    step_tokens = settings.chunked_prefill_size or largest or STEP_TOKENS[device.type]
    # grouped_mm reads its offsets on the device, as a graph needs, only in bfloat16 and on these GPUs.
    capture = (
        backend is not ops
        and weights.dtype == torch.bfloat16
        and torch.cuda.get_device_capability()[0] in (9, 10)
    )
    if device.type == "cuda" and not capture:
        largest = 0
    buckets = bucket_sizes(step_tokens if largest is None else largest)

    slots = min(settings.max_running_requests, MAX_SLOTS)
    width = max(context_length // config.compress_rates[C4], config.index_topk)
    scratch = (
        new_scratch(max((step_tokens, *buckets)), width, device) if settings.indexer == "tiled" else None
    )
    indexer = Indexer(backend, scratch)
    wanted = memory.wanted_capacity(context_length, page_tokens(config), slots, step_tokens)
    capacity = _fit(settings, weights, indexer, wanted, max(buckets, default=0))
    cache = Cache(config, capacity, weights.dtype, device)
    return Runner(weights, cache, indexer, buckets, check_cap(settings, capacity.context_length), capture)


def choose_backend(config: Any, device: torch.device) -> ModuleType:
    sizes = [getattr(config, name) for name in KERNEL_SIZES]
    if device.type == "cuda" and find_spec("triton") and all(n >= 16 and n.bit_count() == 1 for n in sizes):
        return import_module(f"{__name__}.kernels")
    return ops


def _fit(
    settings: SchedulerSettings, weights: Weights, indexer: Indexer, wanted: Capacity, graph_rows: int
) -> Capacity:
    """Graphs hold the cache's addresses, so the cache is sized first, with room left for their pool."""

    def cache_bytes(pages: int) -> int:
        outline = Cache(weights.config, replace(wanted, pages=pages), weights.dtype, torch.device("meta"))
        return sum(buffer.nbytes for buffer in outline.buffers)

    reserved = cache_bytes(0)
    page_bytes = -(-(cache_bytes(PAGES_PER_SNAPSHOT) - reserved) // PAGES_PER_SNAPSHOT)
    if weights.device.type == "cuda":
        cap = check_cap(settings, wanted.context_length)
        steps = [(graph_rows, cap)] if graph_rows else []
        if cap < wanted.context_length or graph_rows < wanted.step_tokens:  # eager steps run beside the pool
            steps.append((wanted.step_tokens, wanted.context_length))
        reserved += int(FRAGMENTATION * sum(_peak_bytes(weights, indexer, wanted, *step) for step in steps))
    free = memory.free_bytes(weights.device) - reserved
    return memory.plan_capacity(settings, wanted, page_bytes, free, memory.CACHE_SHARE[weights.device.type])


def _peak_bytes(weights: Weights, indexer: Indexer, wanted: Capacity, rows: int, context: int) -> int:
    """Measured on a step of padding, which allocates what any other of its size does."""
    cache = Cache(weights.config, replace(wanted, pages=1), weights.dtype, weights.device)
    layout = cache.layout(rows, wanted.slots)
    batch = layout.view(torch.from_numpy(layout.pack([])).to(weights.device))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    forward(weights, batch, cache, indexer, context)
    return torch.cuda.max_memory_allocated() - before
