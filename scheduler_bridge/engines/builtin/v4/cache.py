"""V4's preallocated state: compressed entries in shared pages, and each slot's latest rows in rings.

Every buffer ends in a spare row that takes the writes of padding. Reads are bounded by position, so
nothing needs clearing between sequences.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from scheduler_bridge.engines.builtin.model import Capacity
from scheduler_bridge.engines.builtin.v4.batch import Batch, Layout

C4, C128 = "compressed_sparse_attention", "heavily_compressed_attention"
PAGES_PER_SNAPSHOT = 32
Allocate: TypeAlias = Callable[..., Tensor]


def page_tokens(config: Any) -> int:
    """A page ends where every window and compression group does."""
    return math.lcm(config.sliding_window, 2 * config.compress_rates[C4], config.compress_rates[C128])


class Ring:
    """Each slot's latest rows, stored at position % size. A token looks back over `span` of them.

    `slack` more are kept, so that the state at the last page boundary is still there to be copied.
    """

    def __init__(self, slots: int, span: int, slack: int, dim: int, allocate: Allocate) -> None:
        self.span, self.size = span, span + slack
        self.rows = allocate(slots * self.size + 1, dim)

    def advance(self, new: Tensor, batch: Batch) -> Tensor:
        """Store `new`; return the table that `lookback` indexes: `new`, then the old ring."""
        table = torch.cat([new, self.rows])
        home = batch.slot * self.size + batch.pos % self.size
        # Only a chunk's last `size` rows are kept, so no two writes race for a live row.
        self.rows.index_copy_(0, home.where(batch.ahead < self.size, len(self.rows) - 1), new)
        return table

    def lookback(self, batch: Batch, rows: Tensor) -> Tensor:
        """[len(rows), span] table rows of the tokens up to each row; -1 before position 0."""
        rows = rows[:, None]
        back = torch.arange(self.span - 1, -1, -1, device=rows.device)
        pos = batch.pos[rows] - back
        in_ring = len(batch.pos) + batch.slot[rows] * self.size + pos % self.size
        return torch.where(back <= batch.behind[rows], rows - back, in_ring).where(pos >= 0, -1)

    def before(self, slot: int, boundary: int) -> Tensor:
        """A view of the `span` rows that end at a page boundary."""
        return self.rows.narrow(0, slot * self.size + (boundary - self.span) % self.size, self.span)


@dataclass(frozen=True)
class Stream:
    """One compressor's state: an entry for every `rate` tokens, and its latest inputs."""

    rate: int
    overlap: bool  # an entry also pools the group before its own
    per_page: int
    entries: Tensor  # [pages * per_page + 1, dim]
    tail: Ring  # a value, then a gate


@dataclass(frozen=True)
class LayerCache:
    window: Ring
    compressed: Stream | None = None  # C4 and C128 layers
    index: Stream | None = None  # C4 layers


class Cache:
    """Also the model's `Snapshots`: rings forget, so pages alone cannot resume a prefix."""

    def __init__(self, config: Any, capacity: Capacity, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        slots, size = capacity.slots, capacity.page_tokens

        def allocate(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        def stream(kind: str, dim: int) -> Stream:
            rate, overlap = config.compress_rates[kind], kind == C4
            groups = 2 if overlap else 1
            tail = Ring(slots, groups * rate, size if overlap else 0, 2 * groups * dim, allocate)
            return Stream(
                rate, overlap, size // rate, allocate(capacity.pages * (size // rate) + 1, dim), tail
            )

        dims = {C4: [config.head_dim, config.index_head_dim], C128: [config.head_dim]}
        self.layers = [
            LayerCache(
                Ring(slots, config.sliding_window, size, config.head_dim, allocate),
                *(stream(kind, dim) for dim in dims.get(kind, ())),
            )
            for kind in config.layer_types
        ]
        self.streams = [each for layer in self.layers for each in (layer.compressed, layer.index) if each]
        # [slots + 1, pages in a context] each slot's pages; the last row is padding's.
        self.page_table = torch.zeros(
            slots + 1, -(-capacity.context_length // size), dtype=torch.int64, device=device
        )

        # A group without overlap needs nothing from before a page boundary.
        rings = [layer.window for layer in self.layers] + [each.tail for each in self.streams if each.overlap]
        count = 2 * slots + capacity.pages // PAGES_PER_SNAPSHOT
        self._copies = [(ring, allocate(count, ring.span, ring.rows.shape[1])) for ring in rings]
        self._unused = list(range(count))

    @property
    def buffers(self) -> list[Tensor]:
        rings = [layer.window for layer in self.layers] + [each.tail for each in self.streams]
        entries = [each.entries for each in self.streams]
        return [*entries, *(ring.rows for ring in rings), *(copies for _, copies in self._copies)]

    def layout(self, rows: int, chunks: int) -> Layout:
        rates = tuple(sorted({each.rate for each in self.streams}))
        return Layout(rows, chunks, self.capacity.slots, self.capacity.page_tokens, rates)

    def note_pages(self, batch: Batch) -> None:
        self.page_table[batch.slot, batch.pos // self.capacity.page_tokens] = batch.page

    @property
    def full(self) -> bool:
        return not self._unused

    def snapshot(self, slot: int, position: int) -> int:
        snapshot = self._unused.pop()
        for ring, copies in self._copies:
            copies[snapshot] = ring.before(slot, position)
        return snapshot

    def restore(self, slot: int, pages: Sequence[int], snapshot: int) -> None:
        self.page_table[slot, : len(pages)] = torch.tensor(pages)
        for ring, copies in self._copies:
            ring.before(slot, len(pages) * self.capacity.page_tokens).copy_(copies[snapshot])

    def free(self, snapshot: int) -> None:
        self._unused.append(snapshot)
