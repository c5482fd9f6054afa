"""The prefix cache: lends pages to sequences, and lets a later one start where an earlier one got to."""

from collections import OrderedDict

from scheduler_bridge.engines.builtin.model import Capacity, Snapshots
from scheduler_bridge.engines.builtin.pages import PagePool
from scheduler_bridge.engines.builtin.sequence import TokenSequence


class PrefixCache:
    """Gives a sequence its pages, reusing those that already hold the start of its prompt."""

    def __init__(self, capacity: Capacity, snapshots: Snapshots | None) -> None:
        self._page_tokens = capacity.page_tokens
        self._pool = PagePool(capacity.pages)
        self._snapshots = snapshots
        # By the name of the page that ends there; least recently used first.
        self._snapshot_at: OrderedDict[bytes, int] = OrderedDict()

    @property
    def used_tokens(self) -> int:
        return self._pool.held * self._page_tokens

    def admit(self, sequence: TokenSequence, slot: int, spare_pages: int) -> bool:
        """Give a sequence its cached prefix and pages for its other ids, if `spare_pages` are then left."""
        size = self._page_tokens
        # Pages hold no logits, so an id whose logits are needed is always computed.
        names = sequence.page_names(size)[: sequence.logits_from // size]
        pages = self._pool.find(names)
        known = len(pages)
        while self._snapshots and pages and names[len(pages) - 1] not in self._snapshot_at:
            pages.pop()
        missing = -(-sequence.length // size) - len(pages)
        if missing + spare_pages > self._pool.available(beside=pages):
            return False

        self._pool.share(pages)
        if self._snapshots and pages:
            name = names[len(pages) - 1]
            self._snapshot_at.move_to_end(name)
            self._snapshots.restore(slot, pages, self._snapshot_at[name])
        sequence.computed = len(pages) * size
        sequence.fork = known * size if known > len(pages) else 0
        sequence.pages = pages + [self._pool.allocate() for _ in range(missing)]
        return True

    def grow(self, sequence: TokenSequence) -> bool:
        """Find a page for a sequence's newest id, if one is needed and free."""
        if len(sequence.pages) * self._page_tokens < sequence.length:
            if not self._pool.available():
                return False
            sequence.pages.append(self._pool.allocate())
        return True

    def chunk_limit(self, sequence: TokenSequence) -> int:
        """Where a sequence's next chunk must end. Ending just past a fork leaves a snapshot to reuse."""
        if sequence.fork and sequence.computed <= sequence.fork:
            return min(sequence.fork + self._page_tokens, sequence.length)
        return sequence.length

    def advance(self, sequence: TokenSequence, slot: int, end: int) -> None:
        """Record that the model has computed a sequence up to `end`."""
        size, start = self._page_tokens, sequence.computed
        names = sequence.page_names(size)
        for number in range(start // size, end // size):
            self._pool.publish(sequence.pages[number], names[number])
        sequence.computed = end

        # The last boundary before `end`, not at it, so that the same prompt can use it again.
        pages = (end - 1) // size
        if not self._snapshots or not pages or pages * size < start or names[pages - 1] in self._snapshot_at:
            return
        if pages > 1 and (pages - 1) * size > sequence.prompt_length:
            self._drop_snapshot(names[pages - 2])  # inside a reply, only the latest is of use
        if self._snapshots.full:
            self._drop_snapshot(next(iter(self._snapshot_at)))
        self._snapshot_at[names[pages - 1]] = self._snapshots.snapshot(slot, pages * size)

    def release(self, sequence: TokenSequence) -> None:
        self._pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def flush(self) -> None:
        self._pool.flush()
        for name in list(self._snapshot_at):
            self._drop_snapshot(name)

    def _drop_snapshot(self, name: bytes) -> None:
        if self._snapshots and name in self._snapshot_at:
            self._snapshots.free(self._snapshot_at.pop(name))
