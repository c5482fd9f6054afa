"""A simulated prefix cache: hashes of blocks, and no ids."""

from collections import OrderedDict
from hashlib import blake2b

import numpy as np

from scheduler_bridge.protocol import Ids

BLOCK_TOKENS = 16
# Wider blocks further on keep a million-token prompt from costing the simulation any real time.
WIDE_BLOCK_TOKENS = 1024
_WEIGHTS = np.random.default_rng(0).integers(2**31, size=WIDE_BLOCK_TOKENS, dtype=np.uint32) * 2 + 1


def _block_hashes(ids: Ids, salt: str | None) -> list[int]:
    """One hash for each whole block, which depends on every id up to the block's end."""
    sums = []
    for part, width in (
        (ids[:WIDE_BLOCK_TOKENS], BLOCK_TOKENS),
        (ids[WIDE_BLOCK_TOKENS:], WIDE_BLOCK_TOKENS),
    ):
        blocks = part[: len(part) - len(part) % width].reshape(-1, width)
        sums.append(np.einsum("ij,j->i", blocks, _WEIGHTS[:width]).astype(np.uint64))
    mixed = np.concatenate(sums) + np.uint64(1)
    mixed *= np.arange(1, 2 * len(mixed), 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    seed = int.from_bytes(blake2b(repr(salt).encode(), digest_size=8).digest())
    hashes: list[int] = (np.cumsum(mixed, dtype=np.uint64) ^ np.uint64(seed)).tolist()
    return hashes


def _tokens_in(blocks: int) -> int:
    narrow = min(blocks, WIDE_BLOCK_TOKENS // BLOCK_TOKENS)
    return narrow * BLOCK_TOKENS + (blocks - narrow) * WIDE_BLOCK_TOKENS


def _blocks_in(tokens: int) -> int:
    narrow = min(tokens, WIDE_BLOCK_TOKENS)
    return narrow // BLOCK_TOKENS + (tokens - narrow) // WIDE_BLOCK_TOKENS


class BlockCache:
    """Counts the tokens that a real prefix cache would find, and evicts the least recently used."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.used_tokens = 0
        self._blocks: OrderedDict[int, int] = OrderedDict()  # hash to width, least recently used first

    def visit(self, ids: Ids, salt: str | None) -> int:
        """Cache a prompt, and return how many of its tokens were there. The last is always computed."""
        if min(len(ids) - 1, self.capacity_tokens) < BLOCK_TOKENS:
            return 0
        hashes = _block_hashes(ids[:-1], salt)
        hits = next((index for index, block in enumerate(hashes) if block not in self._blocks), len(hashes))
        for index in range(hits, len(hashes)):
            width = _tokens_in(index + 1) - _tokens_in(index)
            self.used_tokens += width - self._blocks.get(hashes[index], 0)
            self._blocks[hashes[index]] = width
        for block in reversed(hashes):  # so that a prompt's end is evicted before its start
            self._blocks.move_to_end(block)
        while self.used_tokens > self.capacity_tokens:
            self.used_tokens -= self._blocks.popitem(last=False)[1]
        return _tokens_in(hits)

    def add_reply(self, prompt: Ids, reply: list[int], salt: str | None) -> None:
        """Cache a reply after its prompt, all but its last id, which no step has read."""
        if _blocks_in(len(prompt) + len(reply) - 1) > _blocks_in(len(prompt) - 1):
            self.visit(np.concatenate([prompt, np.array(reply, prompt.dtype)]), salt)

    def clear(self) -> None:
        self._blocks.clear()
        self.used_tokens = 0
