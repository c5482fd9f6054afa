"""What one rank has been sent lately: a stand-in for its engine's cache, which no engine lets us ask."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from scheduler_bridge.prefix_hashes import POSITIONS, continued, prompt_end
from scheduler_bridge.protocol import MAX_REPORTED_ENDS, Ids, PrefixHashes, PromptEnd, RankReport

MAX_RUNGS = 131_072
MAX_CONVERSATIONS = 16_384
SMALL_TURN_TOKENS = 128
LIVE_FOR_S = 300.0  # a conversation counts as load for this long after its last turn


@dataclass(slots=True)
class _Rung:
    tokens: int  # since the rung before
    # Some clients rewrite their last message, so that each turn looks like a fork. A rung that a
    # conversation reached by growing therefore starts below zero, by as many small turns as fit in it.
    forks: int = 0
    ends: dict[PromptEnd, None] = field(default_factory=dict)  # oldest first


class Prefixes:
    def __init__(self) -> None:
        # Each is ordered from the least recently used. A rung is always fresher than those above it.
        self._rungs: OrderedDict[int, _Rung] = OrderedDict()
        self._live: OrderedDict[tuple[int, PromptEnd], float] = OrderedDict()  # by a prompt's last rung
        self._names: OrderedDict[int, None] = OrderedDict()
        self._tokens = 0

    def report(self, trail: PrefixHashes, now: float) -> RankReport:
        while self._live and next(iter(self._live.values())) < now - LIVE_FOR_S:
            self._retire(*next(iter(self._live)))
        held = bisect_left(trail.rungs, True, key=lambda digest: digest not in self._rungs)
        top = self._rungs[trail.rungs[held - 1]] if held else _Rung(0)
        return RankReport(
            matched_tokens=POSITIONS[held - 1] if held else 0,
            forks=max(0, top.forks),
            ends=list(islice(reversed(top.ends), MAX_REPORTED_ENDS)),
            named=trail.conversation in self._names,
            conversations=len(self._live),
        )

    def add(self, trail: PrefixHashes, ids: Ids, capacity_tokens: int, now: float) -> int:
        """Remember a prompt, and return how many of its tokens were known."""
        known = self.report(trail, now)
        top = trail.rungs[bisect_left(POSITIONS, known.matched_tokens)]
        if previous := continued(ids, known.matched_tokens, known.ends):
            self._retire(top, previous)
        elif top in self._rungs and not known.named:
            self._rungs[top].forks += 1

        has_grown = 2 * known.matched_tokens > len(ids)
        for index in reversed(range(len(trail.rungs))):
            digest = trail.rungs[index]
            if digest in self._rungs:
                self._rungs.move_to_end(digest)
            else:
                self._rungs[digest] = rung = _Rung(POSITIONS[index] - POSITIONS[max(0, index - 1)])
                rung.forks = -(rung.tokens // SMALL_TURN_TOKENS) if has_grown else 0
                self._tokens += rung.tokens
        end = prompt_end(ids, POSITIONS[len(trail.rungs) - 1], len(ids))
        self._retire(trail.rungs[-1], end)
        self._rungs[trail.rungs[-1]].ends[end] = None
        self._live[trail.rungs[-1], end] = now
        if trail.conversation is not None:
            self._names[trail.conversation] = None
            self._names.move_to_end(trail.conversation)
        self._trim(capacity_tokens)
        return previous[0] - 1 if previous else known.matched_tokens

    def _trim(self, capacity_tokens: int) -> None:
        while self._tokens > capacity_tokens or len(self._rungs) > MAX_RUNGS:
            self._tokens -= self._rungs.popitem(last=False)[1].tokens
        if len(self._live) > MAX_CONVERSATIONS:
            self._retire(*next(iter(self._live)))
        if len(self._names) > MAX_CONVERSATIONS:
            self._names.popitem(last=False)

    def _retire(self, digest: int, end: PromptEnd) -> None:
        self._live.pop((digest, end), None)
        if rung := self._rungs.get(digest):
            rung.ends.pop(end, None)
