"""Chunks of several sequences, packed into one array whose size depends only on the row count."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scheduler_bridge.engines.builtin.model import Chunk

NEVER = 1 << 30  # `ahead` of a padding row: too far from its chunk's end for any ring to keep it
ROW_FIELDS = 6


@dataclass(frozen=True)
class Batch:
    """All that varies between steps lives in these tensors, so a graph can be replayed."""

    ids: Tensor  # [rows]
    slot: Tensor  # [rows]
    pos: Tensor  # [rows]
    page: Tensor  # [rows] the page of that position
    behind: Tensor  # [rows] earlier rows of the same chunk
    ahead: Tensor  # [rows] later rows of the same chunk
    closers: dict[int, Tensor]  # by rate: the rows that complete a compression group, then -1


@dataclass(frozen=True)
class Layout:
    """The fixed shape of a step's packed array, which lets a captured graph be replayed on it."""

    rows: int
    chunks: int  # at most
    spare_slot: int
    page_tokens: int
    rates: tuple[int, ...]

    def pack(self, chunks: Sequence[Chunk]) -> NDArray[np.int64]:
        """A padding row is position 0 of the spare slot: it sees only itself and changes no sequence."""
        fields = np.zeros((ROW_FIELDS, self.rows), np.int64)
        ids, slot, pos, page, behind, ahead = fields
        slot[:], ahead[:] = self.spare_slot, NEVER
        used, size = 0, self.page_tokens
        for chunk in chunks:
            steps = np.arange(len(chunk.ids))
            at = slice(used, used + len(steps))
            ids[at], slot[at], pos[at] = chunk.ids, chunk.slot, chunk.start + steps
            first, last = chunk.start // size, (chunk.end - 1) // size
            page[at] = np.asarray(chunk.pages[first : last + 1])[pos[at] // size - first]
            behind[at], ahead[at] = steps, steps[::-1]
            used = at.stop
        parts = [fields.ravel()]
        for rate in self.rates:
            closers = np.flatnonzero(pos[:used] % rate == rate - 1)
            parts += [closers, np.full(self._max_closers(rate) - len(closers), -1)]
        return np.concatenate(parts)

    def view(self, packed: Tensor) -> Batch:
        sizes = [self.rows] * ROW_FIELDS + [self._max_closers(rate) for rate in self.rates]
        ids, slot, pos, page, behind, ahead, *closers = packed.split_with_sizes(sizes)
        return Batch(ids, slot, pos, page, behind, ahead, dict(zip(self.rates, closers, strict=True)))

    def _max_closers(self, rate: int) -> int:
        # Each chunk may also complete one group that an earlier step began.
        return min(self.rows // rate + self.chunks, self.rows)
