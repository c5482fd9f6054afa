"""Capture memory, and the time of one prefill step, for each way of running it."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from scheduler_bridge.engines.builtin.model import Capacity, Chunk
from scheduler_bridge.engines.builtin.v4 import choose_backend
from scheduler_bridge.engines.builtin.v4.cache import C4, Cache, page_tokens
from scheduler_bridge.engines.builtin.v4.indexer import Indexer, new_scratch
from scheduler_bridge.engines.builtin.v4.runner import Runner, bucket_sizes
from scheduler_bridge.engines.builtin.v4.weights import Weights
from scheduler_bridge.protocol import ID_DTYPE

MODEL_CONTEXT, CAP = 2**20, 262_144
STEP_TOKENS = (128, 512, 2048, 8192, 16384)
CONTEXT = 65_536  # where each timed step ends
LONG_STEP_TOKENS = 2048  # also timed at the end of the model's context
REPEATS = 9
MAX_ERROR = 0.5  # rounding that flips a top-k choice can reach 0.3; unrelated logits differ by 1.4


@dataclass(frozen=True)
class Mode:
    tiled: bool
    cap: int
    graphs: bool = True


MODES = {
    "eager": Mode(tiled=True, cap=MODEL_CONTEXT, graphs=False),
    "uncapped": Mode(tiled=False, cap=MODEL_CONTEXT),
    "capped": Mode(tiled=False, cap=CAP),
    "tiled": Mode(tiled=True, cap=MODEL_CONTEXT),
}


class StepBench:
    """Every mode on the same weights and cache, with as many slots as the engine has."""

    def __init__(self, source: Any, slots: int) -> None:
        config, device, largest = source.config, source.device, max(STEP_TOKENS)
        weights, size = Weights(source, torch.bfloat16), page_tokens(config)
        capacity = Capacity(MODEL_CONTEXT, size, MODEL_CONTEXT // size, slots, largest)
        self._cache = Cache(config, capacity, weights.dtype, device)
        generator = np.random.default_rng(0)
        self._ids = generator.integers(config.vocab_size, size=MODEL_CONTEXT).astype(ID_DTYPE)
        self._pages = generator.permutation(capacity.pages).tolist()
        self._computed = 0
        self.errors: list[float] = []  # of each timed step's logits, relative to the eager step's
        self.runners = {}
        for name, mode in MODES.items():
            scratch = (
                new_scratch(largest, MODEL_CONTEXT // config.compress_rates[C4], device)
                if mode.tiled
                else None
            )
            indexer = Indexer(choose_backend(config, device), scratch)
            buckets = bucket_sizes(largest) if mode.graphs else ()
            self.runners[name] = Runner(weights, self._cache, indexer, buckets, mode.cap, capture=True)

    def capture_mib(self) -> dict[str, float]:
        return {name: each.graphs.memory_bytes / 2**20 for name, each in self.runners.items() if each.graphs}

    def step_ms(self, tokens: int, context: int) -> dict[str, float]:
        """Median wall time from ids on the host to logits. Call it with prefixes of growing length."""
        start, largest = context - tokens, max(STEP_TOKENS)
        for at in range(self._computed, start, largest):
            self.runners["tiled"].step([self._chunk(at, min(at + largest, start))])
        self._computed, snapshot = start, self._cache.snapshot(0, start)
        prefix = self._pages[: start // self._cache.capacity.page_tokens]

        times: dict[str, list[float]] = {name: [] for name in MODES}
        logits = {}
        for _ in range(1 + REPEATS):
            for name, runner in self.runners.items():  # in turns, so that drift falls on all alike
                torch.cuda.synchronize()
                began = time.perf_counter()
                logits[name], graph = runner.step([self._chunk(start, context)])
                torch.cuda.synchronize()
                times[name].append((time.perf_counter() - began) * 1e3)
                assert graph == (MODES[name].graphs and context <= MODES[name].cap)
                self._cache.restore(0, prefix, snapshot)
        self._cache.free(snapshot)
        eager = logits["eager"]
        self.errors += [float((each - eager).norm() / eager.norm()) for each in logits.values()]
        assert all(error < MAX_ERROR for error in self.errors), f"logits differ from eager by {self.errors}"
        return {name: statistics.median(each[1:]) for name, each in times.items()}

    def _chunk(self, start: int, end: int) -> Chunk:
        return Chunk(0, start, self._ids[start:end], self._pages)
