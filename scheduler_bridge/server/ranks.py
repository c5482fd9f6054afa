"""What a scheduler tells gateways about its ranks, so that they can route without sharing anything."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from scheduler_bridge.prefix_hashes import POSITIONS, hash_count
from scheduler_bridge.protocol import PrefixHashes, RankReport
from scheduler_bridge.server.cache_admission.admission import CacheAdmission
from scheduler_bridge.server.prefixes import Prefixes
from scheduler_bridge.server.queue import QueuedRequest

UNKNOWN_CAPACITY_TOKENS = 32 * 2**20


class Ranks:
    """Records the prompts that each rank is sent, and answers cache queries from that record."""

    def __init__(self, count: int, admission: CacheAdmission) -> None:
        self._admission = admission
        self._prefixes = [Prefixes() for _ in range(count)]

    def add(self, entry: QueuedRequest, capacity_tokens: int) -> None:
        """Note an accepted request. The capacity is that of all ranks, or 0 if the engine does not say."""
        prefix_hashes = entry.request.prefix_hashes
        if prefix_hashes and len(prefix_hashes.hashes) == hash_count(len(entry.ids)):
            share = (capacity_tokens or UNKNOWN_CAPACITY_TOKENS) // len(self._prefixes)
            prefixes = self._prefixes[entry.request.rank or 0]
            entry.to_prefill -= prefixes.add(prefix_hashes, entry.ids, share, time.monotonic())

    def flush(self) -> None:
        self._prefixes = [Prefixes() for _ in self._prefixes]
        self._admission.flush()

    def query_cache(self, prefix_hashes: PrefixHashes, entries: Iterable[QueuedRequest]) -> list[RankReport]:
        prefix_hashes = replace(prefix_hashes, hashes=prefix_hashes.hashes[: len(POSITIONS)])
        now = time.monotonic()
        requests = [0] * len(self._prefixes)
        # The wait for cache room counts as backlog, so that gateways of any release route around it.
        backlog = [self._admission.tokens_ahead(rank, prefix_hashes.hashes) for rank in range(len(requests))]
        for entry in entries:
            if not entry.held:
                rank = entry.request.rank or 0
                requests[rank] += 1
                backlog[rank] += entry.to_prefill
        return [
            replace(
                prefixes.report(prefix_hashes, now), requests=requests[rank], backlog_tokens=backlog[rank]
            )
            for rank, prefixes in enumerate(self._prefixes)
        ]
