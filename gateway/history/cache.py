"""Conversations' last requests, bounded in bytes and found by how their messages begin.

An entry is indexed by digests of ever longer beginnings of its messages, which end at fixed positions.
For a quick guess it is also indexed by the few bytes just before its last such positions. Digests say
where to look, and prove nothing: the caller compares the bytes.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from gateway.admission.values import Values
from gateway.history.heads import Heads
from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import Ids

STEPS_PER_DOUBLING = 16
GUESSES, GUESS_BYTES = 8, 512
HEADS_SHARE = 16  # of the memory, one part in so many
# What Python spends on each, beside the body and the ids.
ITEM_BYTES, MARK_BYTES, KEY_BYTES = 40, 200, 160


def positions(first_step_bytes: int) -> list[int]:
    found, step = [0], first_step_bytes
    while found[-1] < 2**40:
        found.append(found[-1] + step)
        if found[-1] >= 2 * STEPS_PER_DOUBLING * step:
            step *= 2
    return found


POSITIONS = positions(512)


class ResumePoint(Struct, frozen=True, gc=False):
    """A place to resume from: just before an assistant's turn."""

    item: int  # the first message after it
    id_offset: int
    state: Hashable  # the renderer's


class CachedRequest(Struct, frozen=True, eq=False):
    """Never changed once made, so that forks and concurrent turns can share it."""

    scope: str
    items: memoryview  # the body, from its first message to the end of its last
    hashes: list[int]  # of `items`, up to each of `POSITIONS` after the first
    ends: list[int]  # of each message in `items`
    marks: list[ResumePoint]
    ids: Ids
    buffer: PromptBuffer | None  # which holds `ids`, from a conversation's second turn on
    setup_json: bytes
    values: Values  # at least as many as `items` has
    names: tuple[int, ...]  # digests by which the conversation is recognised after an early edit


def hashes_within(length: int) -> int:
    return bisect_right(POSITIONS, length) - 1


def hash_messages(scope: str, items: memoryview, known: list[int]) -> Iterator[int]:
    """The digests that follow the `known` ones. Each seeds the next, so known bytes are not read again."""
    digest = known[-1] if known else xxh3_64_intdigest(scope.encode())
    for index in range(len(known), hashes_within(len(items))):
        yield (digest := xxh3_64_intdigest(items[POSITIONS[index] : POSITIONS[index + 1]], digest))


def _guess_keys(scope: str, items: memoryview) -> Iterator[tuple[int, int]]:
    """The last positions, from the end backwards, each with a digest of the bytes just before it."""
    seed, last = xxh3_64_intdigest(scope.encode()) // 2, hashes_within(len(items))
    for end in POSITIONS[last : max(0, last - GUESSES) : -1]:
        yield end, xxh3_64_intdigest(items[max(0, end - GUESS_BYTES) : end], seed + end)


class HistoryCache:
    """Used from the event loop alone. The entries of one scope are invisible to the others."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.heads = Heads(max_bytes // HEADS_SHARE)
        self._entry_bytes, self._max_entry_bytes = 0, max_bytes - self.heads.max_bytes
        self._index: dict[int, CachedRequest] = {}
        # Each entry's keys and size, least recently used first.
        self._entries: OrderedDict[CachedRequest, tuple[list[int], int]] = OrderedDict()

    @property
    def used_bytes(self) -> int:
        return self._entry_bytes + self.heads.used_bytes

    def guess(self, scope: str, items: memoryview) -> tuple[CachedRequest | None, int]:
        """An entry that ends near the end of these messages, and how many bytes they seem to share."""
        for length, key in _guess_keys(scope, items):
            if entry := self._get(scope, key):
                return entry, length
        return None, 0

    def closest(self, scope: str, items: memoryview) -> CachedRequest | None:
        """The newest entry among those whose messages begin most like these."""
        closest = None
        for key in hash_messages(scope, items, []):
            # The rest of a new conversation is hashed later, once its prompt is on its way.
            if (entry := self._get(scope, key)) is None:
                break
            closest = entry
        return closest

    def named(self, scope: str, keys: Iterable[int]) -> CachedRequest | None:
        return next(filter(None, (self._get(scope, key) for key in keys)), None)

    def add(self, entry: CachedRequest, body_bytes: int) -> None:
        keys = [*entry.hashes, *entry.names, *(key for _, key in _guess_keys(entry.scope, entry.items))]
        size = body_bytes + (entry.buffer or entry.ids).nbytes + len(entry.setup_json)
        size += len(entry.ends) * ITEM_BYTES + len(entry.marks) * MARK_BYTES + len(keys) * KEY_BYTES
        if size > self._max_entry_bytes:
            return
        self._index.update(dict.fromkeys(keys, entry))
        self._entries[entry] = keys, size
        self._entry_bytes += size
        while self._entry_bytes > self._max_entry_bytes:
            self.remove(next(iter(self._entries)))

    def remove(self, entry: CachedRequest) -> None:
        keys, size = self._entries.pop(entry, ((), 0))
        self._entry_bytes -= size
        index = self._index
        for key in keys:
            if index.get(key) is entry:
                del index[key]

    def _get(self, scope: str, key: int) -> CachedRequest | None:
        entry = self._index.get(key)
        return entry if entry and entry.scope == scope else None
