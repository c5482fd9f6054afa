"""One CUDA graph per token bucket, all in one memory pool, and an eager path for the rest."""

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from scheduler_bridge.engines.builtin.model import Chunk, Graphs, Step, logit_rows
from scheduler_bridge.engines.builtin.v4.batch import Layout
from scheduler_bridge.engines.builtin.v4.cache import Cache
from scheduler_bridge.engines.builtin.v4.indexer import Indexer
from scheduler_bridge.engines.builtin.v4.network import forward
from scheduler_bridge.engines.builtin.v4.weights import Weights

SMALLEST_BUCKET = 16
DENSE_BUCKETS_FROM = 256
POOLED_STREAMS = 32  # PyTorch hands out this many in turn, and then the same ones again

_capture_streams: "weakref.WeakKeyDictionary[Runner, torch.cuda.Stream]" = weakref.WeakKeyDictionary()


def bucket_sizes(largest: int) -> tuple[int, ...]:
    """Powers of two, and also the sizes halfway between them where padding costs more than launching."""
    powers = [SMALLEST_BUCKET << shift for shift in range(largest.bit_length())]
    halfway = [power * 3 // 2 for power in powers if power >= DENSE_BUCKETS_FROM]
    return tuple(sorted(size for size in {*powers, *halfway, largest} if 0 < size <= largest))


def pick_bucket(tokens: int, context: int, graphs: Graphs | None) -> int | None:
    """The smallest bucket that fits, or None to run eagerly."""
    if graphs is None or context > graphs.max_context:
        return None
    return min((bucket for bucket in graphs.buckets if bucket >= tokens), default=None)


@dataclass(frozen=True)
class _Graph:
    layout: Layout
    inputs: Tensor
    replay: Callable[[], None]


class Runner:
    """Without `capture`, the same padded, static step runs in place of each graph."""

    def __init__(
        self,
        weights: Weights,
        cache: Cache,
        indexer: Indexer,
        buckets: Sequence[int],
        max_context: int,
        capture: bool,
    ) -> None:
        self.capacity, self.snapshots = cache.capacity, cache
        self._weights, self._cache, self._indexer = weights, cache, indexer
        self._pool = torch.cuda.graph_pool_handle() if capture else None
        # Outside the pool and shared by all graphs, so that no graph pins a block of the pool.
        shape = (max(buckets, default=0), weights.config.hidden_size)
        self._hidden = torch.empty(shape, dtype=weights.dtype, device=weights.device)
        self._graphs = {rows: self._static_step(rows, max_context) for rows in buckets}
        if capture and buckets:
            self._capture()
        self.graphs = Graphs(tuple(sorted(buckets)), max_context, self._memory_bytes()) if buckets else None

    def step(self, chunks: Sequence[Chunk]) -> Step:
        # Copied before the step is queued, because the copy waits for the device.
        rows = logit_rows(chunks).to(self._hidden.device)
        hidden, graph = self.hidden(chunks)
        return Step(self._weights.linear("lm_head", hidden[rows]).float(), graph)

    def hidden(self, chunks: Sequence[Chunk]) -> tuple[Tensor, bool]:
        """[tokens, hidden] in chunk order, which the next step may overwrite; and whether a graph ran."""
        tokens, context = sum(len(chunk.ids) for chunk in chunks), max(chunk.end for chunk in chunks)
        bucket = pick_bucket(tokens, context, self.graphs)
        if bucket is None:
            layout = self._cache.layout(tokens, len(chunks))
            batch = layout.view(torch.from_numpy(layout.pack(chunks)).to(self._hidden.device))
            return forward(self._weights, batch, self._cache, self._indexer, context), False
        graph = self._graphs[bucket]
        graph.inputs.copy_(torch.from_numpy(graph.layout.pack(chunks)))
        graph.replay()
        return self._hidden[:tokens], True

    def _static_step(self, rows: int, max_context: int) -> _Graph:
        weights, cache, indexer, out = self._weights, self._cache, self._indexer, self._hidden[:rows]
        layout = cache.layout(rows, self.capacity.slots)
        inputs = torch.from_numpy(layout.pack([])).to(weights.device)
        batch = layout.view(inputs)

        def run() -> None:
            out.copy_(forward(weights, batch, cache, indexer, max_context))

        return _Graph(layout, inputs, run)

    def _capture(self) -> None:
        # Largest first: smaller graphs then fit in the blocks that it has freed.
        order = sorted(self._graphs, reverse=True)
        # One stream for this runner's graphs, since a pool lends a block only to the stream that took it.
        # And for no other runner's: destroying a graph frees the cuBLAS workspace of its whole stream.
        stream = _unshared_stream(self)
        stream.wait_stream(torch.cuda.current_stream())
        # Compile kernels and make this stream's cuBLAS workspace, while no pool competes for memory.
        with torch.cuda.stream(stream):
            for rows in order:
                self._graphs[rows].replay()
        for rows in tqdm(order, "Capturing prefill graphs"):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                self._graphs[rows].replay()
            self._graphs[rows] = replace(self._graphs[rows], replay=graph.replay)

    def _memory_bytes(self) -> int:
        """What the graphs hold for good: their whole pool, their inputs and output, and the scratch."""
        buffers = [self._hidden, self._indexer.scratch, *(graph.inputs for graph in self._graphs.values())]
        total = sum(buffer.nbytes for buffer in buffers if buffer is not None)
        if self._pool is not None:
            gc.collect()
            torch.cuda.empty_cache()
            segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
            total += sum(
                s["total_size"] for s in segments if tuple(s["segment_pool_id"]) == tuple(self._pool)
            )
        return total


def _unshared_stream(runner: Runner) -> torch.cuda.Stream:
    """A stream on which no other living runner has captured."""
    gc.collect()  # a dead runner's graphs must be destroyed before its stream is used again
    for _ in range(POOLED_STREAMS):
        stream: torch.cuda.Stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        if stream not in _capture_streams.values():
            _capture_streams[runner] = stream
            return stream
    raise RuntimeError(f"at most {POOLED_STREAMS} runners may hold graphs at once")
