"""A transformers model behind the engine's model interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from scheduler_bridge.engines.builtin.causal.attention import LayerCache, PackedStep, current_step
from scheduler_bridge.engines.builtin.model import Capacity, Chunk, Step, logit_rows


class CausalModel:
    graphs = None
    snapshots = None

    def __init__(self, network: Any, capacity: Capacity, layers: list[LayerCache]) -> None:
        self.capacity, self.layers = capacity, layers
        self._network = network

    def step(self, chunks: Sequence[Chunk]) -> Step:
        device = self._network.device
        ids = np.concatenate([chunk.ids for chunk in chunks])
        positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        packed = torch.from_numpy(np.stack([ids, positions])).to(device)
        rows = logit_rows(chunks).to(device)
        token = current_step.set(PackedStep(chunks, self.layers, self.capacity.pages, device))
        try:
            output = self._network(
                input_ids=packed[:1], position_ids=packed[1:], use_cache=False, logits_to_keep=rows
            )
        finally:
            current_step.reset(token)
        return Step(output.logits[0].float(), graph=False)
