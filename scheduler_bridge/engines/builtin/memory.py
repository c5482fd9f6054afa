"""How much memory is free, and how large a cache and context it allows."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from scheduler_bridge.engines.builtin.model import Capacity
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings

GIB = 2**30
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Of free memory. The rest is for a step's temporaries and, on a CPU, for every other program.
CACHE_SHARE = {"cuda": 0.85, "cpu": 0.25}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or the limit "max"
        free = min(free, int(CGROUP_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return free


def plan_capacity(
    settings: SchedulerSettings, wanted: Capacity, page_bytes: int, free: int, share: float
) -> Capacity:
    """Fit `wanted` to --cache-tokens, or else to a share of `free` bytes. The context shrinks with it."""
    size = wanted.page_tokens
    if settings.cache_tokens:
        pages = -(-settings.cache_tokens // size)
        if pages * page_bytes > free:
            raise StartupError(
                f"--cache-tokens {settings.cache_tokens} needs {pages * page_bytes / GIB:.1f} GiB; "
                f"at most {max(free, 0) // page_bytes * size} tokens fit in the free memory"
            )
    else:
        pages = min(int(free * share) // page_bytes, wanted.pages)
    if pages < 1:
        raise StartupError(
            "no memory is left for a cache; lower --chunked-prefill-size, or use --engine sglang"
        )
    if settings.context_length and settings.context_length > pages * size:
        raise StartupError(
            f"--context-length {settings.context_length} is more than the cache's {pages * size} tokens; "
            "lower it, or raise --cache-tokens"
        )
    return Capacity(min(wanted.context_length, pages * size), size, pages, wanted.slots, wanted.step_tokens)


def wanted_capacity(context_length: int, page_tokens: int, slots: int, step_tokens: int) -> Capacity:
    """With unlimited memory: a full context for each slot, and as much again for finished requests."""
    pages = 2 * slots * -(-context_length // page_tokens)
    return Capacity(context_length, page_tokens, pages, slots, step_tokens)
