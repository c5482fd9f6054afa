"""The three operations whose work grows with the context, in plain PyTorch.

They are the CPU's path and the specification of `kernels`. Their arguments' shapes are static, while
their work follows each row's true length; whatever lies past it may be garbage.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

ROWS_PER_TILE = 64  # bounds the [rows, entries, ...] temporaries


class Past(NamedTuple):
    """The compressed entries that each row may see: the first `visible` in its slot's pages."""

    entries: Tensor  # [*, dim]
    page_table: Tensor  # [slots, pages]
    per_page: int
    slot: Tensor  # [rows]
    visible: Tensor  # [rows] int32

    def of(self, rows: slice) -> "Past":
        return self._replace(slot=self.slot[rows], visible=self.visible[rows])

    def gather(self, numbers: Tensor) -> Tensor:
        """Entries by their number in the first row's sequence."""
        pages = self.page_table[self.slot[0]][numbers // self.per_page]
        return self.entries[pages * self.per_page + numbers % self.per_page]


def _tiles(slot: Tensor) -> Iterator[slice]:
    """Runs of rows of one sequence."""
    start = 0
    for length in torch.unique_consecutive(slot, return_counts=True)[1].tolist():
        end = start + length
        yield from (slice(at, min(at + ROWS_PER_TILE, end)) for at in range(start, end, ROWS_PER_TILE))
        start = end


def score(q: Tensor, weights: Tensor, past: Past, logits: Tensor) -> None:
    """logits[i, t] = the sum over heads of weights[i, h] * relu(q[i, h] . entry t), for visible t."""
    for at in _tiles(past.slot):
        width = int(past.visible[at].max())
        keys = past.of(at).gather(torch.arange(width, device=q.device)).float()
        logits[at, :width] = (weights[at, None] @ (q[at].float() @ keys.T).relu())[:, 0]


def pick(logits: Tensor, visible: Tensor, picks: Tensor) -> None:
    """Write each row's best visible columns in ascending order, then -1. The earliest wins a tie."""
    k = picks.shape[1]
    width = max(int(visible.max()), k)
    seen = torch.arange(width, device=logits.device) < visible[:, None]
    ranked = logits[:, :width].where(seen, -torch.inf).sort(descending=True, stable=True).indices
    best = ranked[:, :k].sort().values
    picks.copy_(best.where(best < visible[:, None], -1))


def attend(
    q: Tensor,  # [rows, heads, dim]
    sinks: Tensor,  # [heads]
    recent: Tensor,  # [*, dim]; keys are also the values
    window: Tensor,  # [rows, span] rows of `recent`, or -1
    past: Past | None,
    picks: Tensor | None,  # [rows, k]; None attends to every visible entry
) -> Tensor:
    """One softmax over the sliding window, the chosen compressed entries and a sink."""
    out = torch.empty_like(q)
    for at in _tiles(past.slot if past else window.new_zeros(len(q))):
        kv, seen = recent[window[at]], window[at] >= 0
        if past:
            visible = past.visible[at, None]
            every = torch.arange(int(visible.max()), device=q.device).expand(len(kv), -1)
            chosen = every if picks is None else picks[at]
            valid = (chosen >= 0) & (chosen < visible)
            kv = torch.cat([kv, past.of(at).gather(chosen.where(valid, 0))], 1)
            seen = torch.cat([seen, valid], 1)
        kv = kv.float().where(seen[..., None], 0)
        scores = (q[at].float() @ kv.mT * q.shape[-1] ** -0.5).where(seen[:, None], -torch.inf)
        scores = torch.cat([scores, sinks[:, None].expand(len(kv), -1, 1)], -1)
        out[at] = scores.softmax(-1)[..., :-1] @ kv
    return out
