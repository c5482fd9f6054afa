"""The decision: which waiting conversations get a place in one rank's cache, and which lose theirs.

Times are measured in `fill_s`, how long the engine takes to prefill a whole cache. That is what it costs to
give every place to somebody else, whatever the model and the hardware.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

SHARE_FILLS = 16  # a place is kept this long while others wait, so changing places takes 1/16 of the time
PACE = 0.8  # the line should move through within this part of the bound on a wait
MAX_CANDIDATES = 16  # admitted by one decision, apart from those that are due

# A conversation's stretches of tokens, each with a name. Conversations that share one give it the same name.
Parts: TypeAlias = Sequence[tuple[int, int]]


@dataclass(slots=True, eq=False)
class Claim:
    """One conversation, as it stands."""

    parts: Parts
    owner: str = ""
    priority: int = 0
    placed_at: float | None = None  # None without a place
    used_at: float = -math.inf  # when the engine last worked on it; infinite while it does
    quiet_at: float = math.inf  # when it loses its place, unless another turn comes
    waiting_since: float | None = None  # None unless a turn of it waits
    due_at: float = math.inf  # when that turn must go, with or without room


class Cache(NamedTuple):
    tokens: int  # that places may take
    spare_tokens: int  # beyond those, for growth and for conversations on their way out
    fill_s: float
    pause_s: float  # nearly all tool calls are shorter
    max_wait_s: float


class Decision(NamedTuple):
    admitted: list[Claim]
    displaced: list[Claim]
    free_tokens: int
    is_overfull: bool  # the engine has been sent more than it can keep, so losses prove nothing


class Footprint:
    """The tokens that some conversations take together. What they share counts once."""

    def __init__(self, claims: Iterable[Claim] = ()) -> None:
        self.tokens = 0
        self._users: Counter[int] = Counter()
        for claim in claims:
            self.add(claim)

    def add(self, claim: Claim) -> None:
        for name, tokens in claim.parts:
            self._users[name] += 1
            self.tokens += tokens if self._users[name] == 1 else 0

    def remove(self, claim: Claim) -> None:
        for name, tokens in claim.parts:
            self._users[name] -= 1
            self.tokens -= 0 if self._users[name] else tokens

    def with_one_more(self, claim: Claim) -> int:
        return self.tokens + sum(tokens for name, tokens in claim.parts if not self._users[name])


class _Places(Footprint):
    """The conversations that have a place, and how much of the cache each owner has."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        self.claims: dict[Claim, None] = {}
        self.by_owner: Counter[str] = Counter()
        super().__init__(claims)

    def add(self, claim: Claim) -> None:
        super().add(claim)
        self.claims[claim] = None
        self.by_owner[claim.owner] += _length(claim)

    def remove(self, claim: Claim) -> None:
        super().remove(claim)
        del self.claims[claim]
        self.by_owner[claim.owner] -= _length(claim)

    def make_room(self, tokens: int, candidates: Iterable[Claim]) -> None:
        """Remove candidates until the rest fit: low priorities first, then the largest owner's oldest."""
        by_owner: dict[str, list[Claim]] = {}
        for claim in sorted(candidates, key=lambda each: (each.priority, each.placed_at), reverse=True):
            by_owner.setdefault(claim.owner, []).append(claim)

        def order(claims: list[Claim]) -> tuple[int, int, float | None]:
            last = claims[-1]
            return last.priority, _length(last) - self.by_owner[last.owner], last.placed_at

        while by_owner and self.tokens > tokens and len(self.claims) > 1:
            claims = min(by_owner.values(), key=order)
            self.remove(leaving := claims.pop())
            if not claims:
                del by_owner[leaving.owner]


def decide(claims: Sequence[Claim], cache: Cache, now: float) -> Decision:
    placed = [each for each in claims if each.placed_at is not None]
    line = [each for each in claims if each.waiting_since is not None and each.due_at > now]
    admitted = [each for each in claims if each.due_at <= now]
    places = _Places([*(each for each in placed if each.quiet_at > now), *admitted])
    places.make_room(cache.tokens, (each for each in placed if each in places.claims))

    cohorts = max(1, (Footprint([*places.claims, *line]).tokens - places.tokens) / cache.tokens)
    share_s = min(SHARE_FILLS * cache.fill_s, PACE * cache.max_wait_s / cohorts)
    chosen = []
    for _ in range(min(len(line), MAX_CANDIDATES)):
        first = min(line, key=lambda each: (-each.priority, places.by_owner[each.owner], each.waiting_since))
        if not _take_place(first, places, cache, now - share_s):
            break  # nobody overtakes, or long conversations would always wait until they are due
        line.remove(first)
        chosen.append(first)

    # An engine evicts what was used longest ago. That is a conversation in a tool call, and not one that
    # has just lost its place. So a newcomer waits until those with a place have been back since.
    staying = [each for each in placed if each in places.claims]
    oldest_use = max(min((each.used_at for each in staying), default=math.inf), now - cache.pause_s)
    resident = Footprint({*staying, *admitted, *(each for each in claims if each.used_at >= oldest_use)})
    limit = cache.tokens + cache.spare_tokens
    is_overfull = resident.tokens > limit
    for claim in chosen:
        if resident.tokens and resident.with_one_more(claim) > max(limit, resident.tokens):
            break
        resident.add(claim)
        admitted.append(claim)
    displaced = [each for each in placed if each not in places.claims]
    return Decision(admitted, displaced, cache.tokens - places.tokens, is_overfull)


def _take_place(claim: Claim, places: _Places, cache: Cache, served_before: float) -> bool:
    """Add a conversation to `places`, if it fits once those that should yield to it have gone."""
    owned = places.by_owner[claim.owner]

    def yields(other: Claim) -> bool:
        if other.placed_at is None or other.priority > claim.priority:
            return False
        theirs = places.by_owner[other.owner]
        has_had_its_share = other.placed_at <= served_before and theirs >= owned
        is_past_fair_share = theirs - _length(other) >= owned + _length(claim)
        return other.priority < claim.priority or has_had_its_share or is_past_fair_share

    before = list(places.claims)
    yielding = [each for each in before if yields(each)]
    places.add(claim)
    places.make_room(cache.tokens, yielding)
    if places.tokens <= cache.tokens or len(places.claims) == 1:
        return True
    places.remove(claim)
    for each in before:
        if each not in places.claims:
            places.add(each)
    return False


def _length(claim: Claim) -> int:
    return sum(tokens for _, tokens in claim.parts)
