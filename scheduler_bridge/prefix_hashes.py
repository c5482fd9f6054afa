"""Hashes of a prompt's prefixes, by which a scheduler recognises it without seeing its ids.

Every prompt is cut into blocks at the same `POSITIONS`: 64 tokens apart at first, and later never further
apart than a 32nd of their position. Each hash covers all ids before one position, so two prompts share a
hash only if they share that prefix. Both ends must agree on the positions: they are part of the protocol.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise

from xxhash import xxh3_64, xxh3_64_intdigest

from scheduler_bridge.protocol import Ids, PromptEnd

POSITIONS = [0]
while POSITIONS[-1] < 2**26:
    POSITIONS.append(POSITIONS[-1] + max(64, 2 ** POSITIONS[-1].bit_length() // 64))


def name_digest(*parts: str | None) -> int:
    return xxh3_64_intdigest(repr(parts).encode())


def hash_count(tokens: int) -> int:
    """How many prefix hashes a prompt of this length has.

    Its last id is left out: the next turn may have `</think>` where this one has `<think>`.
    """
    return bisect_left(POSITIONS, tokens)


class PrefixHasher:
    """Hashes the prompts of one `PromptBuffer`, which are prefixes of each other. No id is hashed twice."""

    def __init__(self, cache_salt: str | None) -> None:
        self._state = xxh3_64(seed=name_digest(cache_salt))
        self._hashes = [self._state.intdigest()]

    def hashes(self, ids: Ids) -> list[int]:
        """For each position, a hash of the salt and of all ids before it."""
        state, hashes, view, count = self._state, self._hashes, ids.data, hash_count(len(ids))
        for start, end in pairwise(POSITIONS[len(hashes) - 1 : count]):
            state.update(view[start:end])
            hashes.append(state.intdigest())
        return hashes[: max(1, count)]


def hash_prefixes(ids: Ids, cache_salt: str | None) -> list[int]:
    return PrefixHasher(cache_salt).hashes(ids)


def prompt_end(ids: Ids, start: int, length: int) -> PromptEnd:
    """Identifies the prompt `ids[:length]` among those that share the prefix hash at position `start`."""
    return length, xxh3_64_intdigest(ids.data[start : length - 1])


def continued(ids: Ids, start: int, ends: Iterable[PromptEnd]) -> PromptEnd | None:
    """The longest of the earlier prompts that `ids` repeat or extend."""
    found = (end for end in ends if start < end[0] <= len(ids) and prompt_end(ids, start, end[0]) == end)
    return max(found, default=None)
