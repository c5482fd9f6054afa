"""Chooses each step's work: a token for every reply in progress, then prompts by priority and age."""

from bisect import insort
from collections.abc import Container
from operator import attrgetter

from scheduler_bridge.engines.builtin.model import Capacity, Chunk
from scheduler_bridge.engines.builtin.prefixes import PrefixCache
from scheduler_bridge.engines.builtin.sequence import TokenSequence

# A row of logits is as wide as the vocabulary: 256 of DeepSeek's take 132 MB.
MAX_SCORED_ROWS = 256


class Batcher:
    """Decides which sequences run in each step, and preempts some when the cache is full."""

    def __init__(self, capacity: Capacity, cache: PrefixCache) -> None:
        self._capacity, self._cache = capacity, cache
        self._sequences: list[TokenSequence] = []  # running and waiting, by `order`
        self._free_slots = list(reversed(range(capacity.slots)))
        self.preemptions = 0

    def add(self, sequence: TokenSequence) -> None:
        insort(self._sequences, sequence, key=attrgetter("order"))

    def remove(self, sequence: TokenSequence) -> None:
        self._sequences.remove(sequence)
        self._vacate(sequence)

    def plan(self, paused: Container[TokenSequence] = ()) -> dict[TokenSequence, Chunk]:
        """With none paused, it is never empty: the first sequence in order can take any other's pages."""
        for sequence in self._sequences:
            while sequence.decoding and not self._cache.grow(sequence):
                self._preempt(self._running()[-1])

        chunks = {}
        budget = max(self._capacity.step_tokens - sum(each.decoding for each in self._sequences), 1)
        spare_rows = MAX_SCORED_ROWS  # of logits, beyond the one that each chunk has
        blocked = False  # nobody overtakes a waiting request, or a long prompt would wait for ever
        for sequence in self._sequences:
            if sequence in paused:
                continue
            if sequence.slot is None and budget:
                blocked = blocked or not self._admit(sequence)
            if sequence.slot is None or not (budget or sequence.decoding):
                continue
            start, end, rows = sequence.computed, sequence.length, 1
            if not sequence.decoding:
                logits_from = sequence.logits_from
                end = min(start + budget, self._cache.chunk_limit(sequence), logits_from + 1 + spare_rows)
                rows = max(1, end - logits_from)
                spare_rows -= rows - 1
                budget -= end - start
            chunks[sequence] = Chunk(sequence.slot, start, sequence.ids[start:end], sequence.pages, rows)
        return chunks

    def _admit(self, sequence: TokenSequence) -> bool:
        """Start a sequence, preempting running ones of a lower priority if it needs their room."""
        running = self._running()
        # A spare page for each running reply, or this one would be preempted at once.
        while not (self._free_slots and self._cache.admit(sequence, self._free_slots[-1], len(running))):
            if running[-1].priority >= sequence.priority:
                return False
            self._preempt(running.pop())
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return True

    def _running(self) -> list[TokenSequence]:
        return [sequence for sequence in self._sequences if sequence.slot is not None]

    def _preempt(self, sequence: TokenSequence) -> None:
        """Make a sequence wait again. It later resumes from whatever of its pages is still cached."""
        self.preemptions += 1
        self._vacate(sequence)

    def _vacate(self, sequence: TokenSequence) -> None:
        if sequence.slot is not None:
            self._cache.release(sequence)
            self._free_slots.append(sequence.slot)
            sequence.slot = None
