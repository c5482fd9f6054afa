"""Digests of a prompt's prefixes, by which a scheduler recognises it without seeing its ids.

The rungs stand at the same positions in every prompt: 64 tokens apart at first, and never further
apart than a 32nd of their position. Both ends must agree on them, so they are part of the protocol.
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


def rung_count(tokens: int) -> int:
    """A prompt's last id is left out: the next turn may have `</think>` where this one has `<think>`."""
    return bisect_left(POSITIONS, tokens)


class GrowingLadder:
    """The digests of prompts of which each two begin alike, such as a lineage's. No id is hashed twice."""

    def __init__(self, cache_salt: str | None) -> None:
        self._state = xxh3_64(seed=name_digest(cache_salt))
        self._rungs = [self._state.intdigest()]

    def climb(self, ids: Ids) -> list[int]:
        """For each rung, a digest of the salt and of all ids before it."""
        state, rungs, view, count = self._state, self._rungs, ids.data, rung_count(len(ids))
        for start, end in pairwise(POSITIONS[len(rungs) - 1 : count]):
            state.update(view[start:end])
            rungs.append(state.intdigest())
        return rungs[: max(1, count)]


def climb(ids: Ids, cache_salt: str | None) -> list[int]:
    return GrowingLadder(cache_salt).climb(ids)


def prompt_end(ids: Ids, start: int, length: int) -> PromptEnd:
    """How the first `length` ids go on from the rung at position `start`."""
    return length, xxh3_64_intdigest(ids.data[start : length - 1])


def continued(ids: Ids, start: int, ends: Iterable[PromptEnd]) -> PromptEnd | None:
    """The longest of the earlier prompts that `ids` repeat or extend."""
    found = (end for end in ends if start < end[0] <= len(ids) and prompt_end(ids, start, end[0]) == end)
    return max(found, default=None)
