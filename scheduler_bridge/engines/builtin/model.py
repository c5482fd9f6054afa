"""What the scheduler loop needs of a model.

A model's cache is a fixed number of pages, each for a fixed number of tokens. The scheduler
decides who holds which page; the model only reads and writes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Step(NamedTuple):
    logits: Tensor  # [chunks, vocabulary] float32, after each chunk's last id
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
