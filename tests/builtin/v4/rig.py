"""The V4 runner on a cache that starts as NaN, so that any use of unwritten state reaches the logits."""

from itertools import pairwise

import numpy as np
import torch

from scheduler_bridge.engines.builtin.model import Capacity, Chunk
from scheduler_bridge.engines.builtin.v4 import ops
from scheduler_bridge.engines.builtin.v4.cache import Cache
from scheduler_bridge.engines.builtin.v4.indexer import Indexer
from scheduler_bridge.engines.builtin.v4.runner import Runner
from scheduler_bridge.engines.builtin.v4.weights import Weights
from tests.builtin.harness import VOCAB_SIZE

LENGTH, BUCKETS = 420, (8, 64, 256)
CAPACITY = Capacity(context_length=1024, page_tokens=128, pages=12, slots=3, step_tokens=512)
IDS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(3, LENGTH)).astype(np.uint32)
PAGES = np.random.default_rng(0).permutation(12).reshape(3, 4).tolist()  # by slot


def oracle_logits(model):
    return model(torch.from_numpy(IDS.astype(np.int64)).to(model.device), use_cache=False).logits


class Rig:
    def __init__(
        self,
        model,
        expected,
        backend=ops,
        tiled=True,
        buckets=BUCKETS,
        cap=512,
        dtype=torch.float32,
        capture=False,
    ):
        self.weights, self.expected = Weights(model, dtype), expected
        self.cache = Cache(model.config, CAPACITY, dtype, model.device)
        for buffer in self.cache.buffers:
            buffer.fill_(torch.nan)
        self.scratch = torch.full((48 * 128,), torch.nan, device=model.device) if tiled else None
        self.runner = Runner(self.weights, self.cache, Indexer(backend, self.scratch), buckets, cap, capture)
        self.pages = [list(pages) for pages in PAGES]
        self.modes = []

    def logits(self, *spans):
        """Run (sequence, slot, start, end) spans as one step."""
        chunks = [Chunk(slot, a, IDS[sequence, a:b], self.pages[slot]) for sequence, slot, a, b in spans]
        hidden, graph = self.runner.hidden(chunks)
        self.modes.append("graph" if graph else "eager")
        return self.weights.linear("lm_head", hidden).float()

    def check(self, *spans):
        expected = torch.cat([self.expected[sequence, a:b] for sequence, _, a, b in spans])
        torch.testing.assert_close(self.logits(*spans), expected, atol=1e-4, rtol=0)

    def feed(self, cuts, slot=0):
        for a, b in pairwise(cuts):
            self.check((0, slot, a, b))

    def fork(self, position, source=0, target=1):
        """Give `target` the prefix of `source`, by its pages and a snapshot."""
        shared = self.pages[source][: position // CAPACITY.page_tokens]
        self.pages[target][: len(shared)] = shared
        self.cache.restore(target, shared, self.cache.snapshot(source, position))
