"""Agent conversations that grow, as token ids, and the cache hits that are possible for them."""

from dataclasses import dataclass

import numpy as np

from scheduler_bridge.engines.sim.cache import BlockCache
from scheduler_bridge.protocol import ID_DTYPE, Ids

SYSTEM_TOKENS = 12_288
REPLY_TOKENS = 16
ORDINARY_IDS = (100, 40_000)


@dataclass(frozen=True)
class Conversation:
    start_s: float
    ids: Ids  # each turn's prompt is a prefix of these
    lengths: list[int]
    pauses_s: list[float]  # after each turn, while the agent runs its tool


def conversations(count: int, seed: int) -> list[Conversation]:
    """All share one system prompt. A quarter start at once, and the rest within 20 s."""
    random = np.random.default_rng(seed)
    system = random.integers(*ORDINARY_IDS, SYSTEM_TOKENS, ID_DTYPE)
    made = []
    for index in range(count):
        turns = int(random.integers(4, 25))
        # A short task, and then tool results with a median of 1,500 tokens and a long tail.
        growth = [random.integers(20, 2000), *random.lognormal(np.log(1500), 1, turns - 1).clip(30, 30_000)]
        lengths = (SYSTEM_TOKENS + np.cumsum(growth)).astype(int).tolist()
        ids = np.concatenate([system, random.integers(*ORDINARY_IDS, lengths[-1] - SYSTEM_TOKENS, ID_DTYPE)])
        start_s = random.uniform(0, 20) if index % 4 else 0.0
        made.append(Conversation(start_s, ids, lengths, random.exponential(1.0, turns).tolist()))
    return made


def perfect_cache(workload: list[Conversation]) -> tuple[int, int]:
    """The tokens that one shared cache without a bound would find, and the tokens that it would hold."""
    cache = BlockCache(2**62)
    hits = sum(cache.visit(each.ids[:length], None) for each in workload for length in each.lengths)
    return hits, cache.used_tokens
