"""What one rank has been sent lately: a stand-in for its engine's cache, which no engine lets us ask."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from scheduler_bridge.prefix_hashes import POSITIONS, continued, prompt_end
from scheduler_bridge.protocol import MAX_REPORTED_ENDS, Ids, PrefixHashes, PromptEnd, RankReport

MAX_BLOCKS = 131_072
MAX_CONVERSATIONS = 16_384
SMALL_TURN_TOKENS = 128
LIVE_FOR_S = 300.0  # a conversation counts as load for this long after its last turn


@dataclass(slots=True)
class _Block:
    """The ids between one prefix hash and the one before it."""

    tokens: int
    # How many conversations branched off here. Some clients rewrite their last message, which makes each
    # turn look like a fork. So in a block that a growing conversation added, the count starts below zero,
    # by as many small turns as fit in the block.
    forks: int = 0
    ends: dict[PromptEnd, None] = field(default_factory=dict)  # oldest first


class Prefixes:
    """The prefix hashes that one rank has been sent lately, and where its conversations last ended."""

    def __init__(self) -> None:
        # All three are least recently used first. A prompt's later blocks are evicted before earlier ones.
        self._blocks: OrderedDict[int, _Block] = OrderedDict()
        self._live: OrderedDict[tuple[int, PromptEnd], float] = OrderedDict()  # by last hash and end
        self._names: OrderedDict[int, None] = OrderedDict()
        self._tokens = 0

    def report(self, prefix_hashes: PrefixHashes, now: float) -> RankReport:
        while self._live and next(iter(self._live.values())) < now - LIVE_FOR_S:
            self._retire(*next(iter(self._live)))
        held = bisect_left(prefix_hashes.hashes, True, key=lambda each: each not in self._blocks)
        last = self._blocks[prefix_hashes.hashes[held - 1]] if held else _Block(0)
        return RankReport(
            matched_tokens=POSITIONS[held - 1] if held else 0,
            forks=max(0, last.forks),
            ends=list(islice(reversed(last.ends), MAX_REPORTED_ENDS)),
            named=prefix_hashes.conversation in self._names,
            conversations=len(self._live),
        )

    def add(self, prefix_hashes: PrefixHashes, ids: Ids, capacity_tokens: int, now: float) -> int:
        """Remember a prompt, and return how many of its tokens were known."""
        known = self.report(prefix_hashes, now)
        last = prefix_hashes.hashes[bisect_left(POSITIONS, known.matched_tokens)]
        if previous := continued(ids, known.matched_tokens, known.ends):
            self._retire(last, previous)
        elif last in self._blocks and not known.named:
            self._blocks[last].forks += 1

        has_grown = 2 * known.matched_tokens > len(ids)
        for index in reversed(range(len(prefix_hashes.hashes))):
            prefix_hash = prefix_hashes.hashes[index]
            if prefix_hash in self._blocks:
                self._blocks.move_to_end(prefix_hash)
            else:
                self._blocks[prefix_hash] = block = _Block(POSITIONS[index] - POSITIONS[max(0, index - 1)])
                block.forks = -(block.tokens // SMALL_TURN_TOKENS) if has_grown else 0
                self._tokens += block.tokens
        end = prompt_end(ids, POSITIONS[len(prefix_hashes.hashes) - 1], len(ids))
        self._retire(prefix_hashes.hashes[-1], end)
        self._blocks[prefix_hashes.hashes[-1]].ends[end] = None
        self._live[prefix_hashes.hashes[-1], end] = now
        if prefix_hashes.conversation is not None:
            self._names[prefix_hashes.conversation] = None
            self._names.move_to_end(prefix_hashes.conversation)
        self._trim(capacity_tokens)
        return previous[0] - 1 if previous else known.matched_tokens

    def _trim(self, capacity_tokens: int) -> None:
        while self._tokens > capacity_tokens or len(self._blocks) > MAX_BLOCKS:
            self._tokens -= self._blocks.popitem(last=False)[1].tokens
        if len(self._live) > MAX_CONVERSATIONS:
            self._retire(*next(iter(self._live)))
        if len(self._names) > MAX_CONVERSATIONS:
            self._names.popitem(last=False)

    def _retire(self, prefix_hash: int, end: PromptEnd) -> None:
        self._live.pop((prefix_hash, end), None)
        if block := self._blocks.get(prefix_hash):
            block.ends.pop(end, None)
