"""The last request of each conversation, bounded in bytes and found by how its messages begin.

A cached request is indexed in three ways:

- by digests of ever longer prefixes of its messages' bytes, which end at the fixed `POSITIONS`;
- for a quick guess, by digests of the few bytes just before the last of those positions;
- by fingerprints of its opening turns, which survive most edits and serve to report a cache miss.

A digest only says where to look. The caller then compares the bytes.
"""

import sys
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from gateway.admission.values import Values
from gateway.conversation.request import SetupItem
from gateway.history.heads import Heads
from gateway.images.fates import Fate
from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import ID_DTYPE, Ids

STEPS_PER_DOUBLING = 16
GUESSES, GUESS_BYTES = 8, 512
HEADS_SHARE = 16  # heads get 1/16 of the cache's bytes
# Python's overhead for each message, resume point and index key.
ITEM_BYTES, RESUME_POINT_BYTES, KEY_BYTES = 40, 200, 160
FATE_BYTES = 400


def positions(first_step_bytes: int) -> list[int]:
    found, step = [0], first_step_bytes
    while found[-1] < 2**40:
        found.append(found[-1] + step)
        if found[-1] >= 2 * STEPS_PER_DOUBLING * step:
            step *= 2
    return found


POSITIONS = positions(512)


class ResumePoint(Struct, frozen=True, gc=False):
    """Where rendering can start again: just before an assistant's turn."""

    item: int  # the index of the first message after it
    id_offset: int  # how many ids come before it
    state: Hashable  # the template's state there


class CachedRequest(Struct, frozen=True, eq=False):
    """A request's message bytes, token ids and resume points. Immutable, so concurrent turns can share it."""

    scope: str
    items: memoryview  # the body, from its first message to the end of its last
    hashes: list[int]  # of `items`, up to each of `POSITIONS` after the first
    ends: list[int]  # of each message in `items`
    resume_points: list[ResumePoint]
    ids: Ids
    buffer: PromptBuffer | None  # which holds `ids`, from a conversation's second turn on
    setup_json: bytes
    values: Values  # at least as many as `items` has
    fingerprints: tuple[int, ...]  # digests by which the conversation is recognised after an early edit
    setup_items: tuple[SetupItem, ...] = ()
    fates: Sequence[Fate] = ()  # of its images, with the files that a scheduler may ask for


def hashes_within(length: int) -> int:
    return bisect_right(POSITIONS, length) - 1


def hash_messages(scope: str, items: memoryview, earlier: list[int]) -> Iterator[int]:
    """The digests that follow the `earlier` ones. Each seeds the next, so no byte is hashed twice."""
    digest = earlier[-1] if earlier else xxh3_64_intdigest(scope.encode())
    for index in range(len(earlier), hashes_within(len(items))):
        yield (digest := xxh3_64_intdigest(items[POSITIONS[index] : POSITIONS[index + 1]], digest))


def _guess_keys(scope: str, items: memoryview) -> Iterator[tuple[int, int]]:
    """The last positions, from the end backwards, each with a digest of the bytes just before it."""
    seed, last = xxh3_64_intdigest(scope.encode()) // 2, hashes_within(len(items))
    for end in POSITIONS[last : max(0, last - GUESSES) : -1]:
        yield end, xxh3_64_intdigest(items[max(0, end - GUESS_BYTES) : end], seed + end)


class HistoryCache:
    """The cached requests of one worker; the oldest are evicted first. Used only from the event loop.

    A request is found only from its own scope, so no API key sees what another has sent.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.heads = Heads(max_bytes // HEADS_SHARE)
        self._request_bytes, self._max_request_bytes = 0, max_bytes - self.heads.max_bytes
        self._index: dict[int, CachedRequest] = {}
        # Each request's index keys and size, least recently used first.
        self._requests: OrderedDict[CachedRequest, tuple[list[int], int]] = OrderedDict()
        self.replies: dict[CachedRequest, Ids] = {}  # what the model answered to each, once it has

    @property
    def used_bytes(self) -> int:
        return self._request_bytes + self.heads.used_bytes

    def guess(self, scope: str, items: memoryview) -> tuple[CachedRequest | None, int]:
        """A request that ends near the end of these messages, and how many bytes they seem to share."""
        for length, key in _guess_keys(scope, items):
            if cached := self._get(scope, key):
                return cached, length
        return None, 0

    def closest(self, scope: str, items: memoryview) -> CachedRequest | None:
        """The newest request among those whose messages begin most like these."""
        closest = None
        for key in hash_messages(scope, items, []):
            # The rest of a new conversation is hashed later, once its prompt is on its way.
            if (cached := self._get(scope, key)) is None:
                break
            closest = cached
        return closest

    def by_fingerprint(self, scope: str, keys: Iterable[int]) -> CachedRequest | None:
        return next(filter(None, (self._get(scope, key) for key in keys)), None)

    def add(self, cached: CachedRequest, body_bytes: int) -> None:
        keys = [
            *cached.hashes,
            *cached.fingerprints,
            *(key for _, key in _guess_keys(cached.scope, cached.items)),
        ]
        size = body_bytes + (cached.buffer or cached.ids).nbytes + len(cached.setup_json)
        size += sum([len(item.json) + RESUME_POINT_BYTES for item in cached.setup_items])
        if cached.fates:
            size += cached.fates[-1].spent.file_bytes + len(cached.fates) * FATE_BYTES
        # A template's state only grows in a conversation. V4.1's has a bit for each deferred tool.
        state_bytes = sys.getsizeof(cached.resume_points[-1].state)
        size += (
            len(cached.ends) * ITEM_BYTES
            + len(cached.resume_points) * (RESUME_POINT_BYTES + state_bytes)
            + len(keys) * KEY_BYTES
        )
        if size > self._max_request_bytes:
            return
        self._index.update(dict.fromkeys(keys, cached))
        self._requests[cached] = keys, size
        self._grow(size)

    def add_reply(self, cached: CachedRequest, ids: list[int]) -> None:
        if cached in self._requests:
            self.replies[cached] = reply = np.array(ids, ID_DTYPE)
            keys, size = self._requests[cached]
            self._requests[cached] = keys, size + reply.nbytes + KEY_BYTES
            self._grow(reply.nbytes + KEY_BYTES)

    def remove(self, cached: CachedRequest) -> None:
        keys, size = self._requests.pop(cached, ((), 0))
        self._request_bytes -= size
        self.replies.pop(cached, None)
        index = self._index
        for key in keys:
            if index.get(key) is cached:
                del index[key]

    def _grow(self, size: int) -> None:
        self._request_bytes += size
        while self._request_bytes > self._max_request_bytes:
            self.remove(next(iter(self._requests)))

    def _get(self, scope: str, key: int) -> CachedRequest | None:
        cached = self._index.get(key)
        return cached if cached and cached.scope == scope else None
