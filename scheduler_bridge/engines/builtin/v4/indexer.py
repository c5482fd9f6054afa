"""The C4 indexer's selection: the one place where memory grows as rows times context."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.ops import Past

SCRATCH_BYTES = 384 * 2**20
WIDTH_STEP = 64  # keeps every row of logits aligned


def new_scratch(rows: int, width: int, device: torch.device) -> Tensor:
    """Room for the logits of one row at least, and of `rows` at most."""
    width += -width % WIDTH_STEP
    return torch.empty(min(max(SCRATCH_BYTES // 4, width), rows * width), dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Indexer:
    """Without `scratch`, logits are one [rows, width] float32 tensor, which a graph keeps for good.

    With it, rows take turns in that one buffer, shared by every layer, graph and eager step.
    """

    backend: ModuleType  # `ops` or `kernels`
    scratch: Tensor | None

    def select(
        self,
        q: Tensor,  # [rows, heads, dim]
        weights: Tensor,  # [rows, heads] float32
        past: Past,
        width: int,  # a static bound on the entries that a row sees
        k: int,
    ) -> Tensor:
        """[rows, k] entry numbers in ascending order, -1 where fewer than k exist."""
        rows, width = len(q), max(width, k)
        width += -width % WIDTH_STEP
        buffer = weights.new_empty(rows * width) if self.scratch is None else self.scratch
        tile = len(buffer) // width
        picks = past.visible.new_empty(rows, k)
        for start in range(0, rows, tile):
            at = slice(start, min(start + tile, rows))
            logits = buffer[: (at.stop - start) * width].view(-1, width)
            self.backend.score(q[at], weights[at], past.of(at), logits)
            self.backend.pick(logits, past.visible[at], picks[at])
        return picks
