"""What the scheduler loop needs of a model.

A model's cache is a fixed number of pages, each for a fixed number of tokens. The scheduler
decides who holds which page; the model only reads and writes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from scheduler_bridge.protocol import Ids


@dataclass(frozen=True)
class Capacity:
    context_length: int
    page_tokens: int
    pages: int
    slots: int  # sequences in progress at once
    step_tokens: int

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_tokens


@dataclass(frozen=True)
class Chunk:
    """The next ids of the sequence in `slot`, of which `start` are computed already."""

    slot: int
    start: int
    ids: Ids
    pages: Sequence[int]  # from position 0 to `end` at least
    logit_rows: int = 1  # how many of its last ids need the logits that follow them

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


def logit_rows(chunks: Sequence[Chunk]) -> Tensor:
    """Which of a step's tokens need logits."""
    ends = accumulate(len(chunk.ids) for chunk in chunks)
    spans = (range(end - chunk.logit_rows, end) for chunk, end in zip(chunks, ends, strict=True))
    return torch.tensor([row for span in spans for row in span])


class Step(NamedTuple):
    logits: Tensor  # [rows, vocabulary] float32: each chunk's `logit_rows`, in order
    graph: bool


@dataclass(frozen=True)
class Graphs:
    buckets: tuple[int, ...]  # tokens in a step
    max_context: int
    memory_bytes: int


class Snapshots(Protocol):
    """Copies of the state that a slot keeps outside its pages, which a prefix needs to be resumed."""

    @property
    def full(self) -> bool: ...

    def snapshot(self, slot: int, position: int) -> int:
        """Copy the state at a page boundary, at most one page behind the slot's last chunk's end."""

    def restore(self, slot: int, pages: Sequence[int], snapshot: int) -> None:
        """Let `slot` go on from the end of `pages`, where `snapshot` was taken."""

    def free(self, snapshot: int) -> None: ...


class Model(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def graphs(self) -> Graphs | None: ...

    @property
    def snapshots(self) -> Snapshots | None:
        """None if the pages hold everything."""

    def step(self, chunks: Sequence[Chunk]) -> Step:
        """Run chunks of distinct slots in one forward pass."""
