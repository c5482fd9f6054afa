"""The routing decision. Every cost is in prompt tokens: the time that prefilling so many would take."""

from collections.abc import Sequence
from typing import NamedTuple

RUNNING_REQUEST_COST = 32  # by which one more decoding request slows a step
REPLY_COST = 65_536  # how long a reply keeps its place in an engine
REPEAT_FACTOR = 2  # a needless prefill delays its own request, and as much again those behind it
EAGER_SHARE = 0.25  # added to a prefill that runs without graphs
EAGER_BATCH_COST = 8_192  # the others in that batch lose their graph too
BALANCE_COST = 65_536  # of joining the busiest rank instead of an unused one


class Candidate(NamedTuple):
    """One rank of one scheduler, as it stands for one request."""

    matched_tokens: int = 0  # of this prompt, that it has been sent lately
    forks: int = 0  # other conversations that branched off where the match ends
    familiar: bool = False  # it had an earlier turn of this conversation
    backlog_tokens: int = 0  # that it has yet to prefill
    requests: int = 0  # running or queued
    conversations: int = 0  # live ones
    turnovers: float = 0.0  # how often all of its scheduler's places must change hands before one is free
    within_cap: bool = True  # its prefill graphs hold this prompt


def choose(places: Sequence[Candidate], tokens: int) -> list[int]:
    """The indices of `places` for a prompt of `tokens`, best first. Equals keep their order."""
    longest = max(place.matched_tokens for place in places)
    holders = [place for place in places if place.matched_tokens == longest]
    forks = sum(place.forks for place in holders)
    # A conversation that rewrote its last turn is not familiar, but nobody else has used its prefix.
    returning = any(place.familiar for place in holders) or (not forks and 2 * longest > tokens)
    most_conversations = max(place.conversations for place in places)
    most_requests = max(place.requests for place in places)

    def crowding(place: Candidate) -> float:
        # Requests weigh more, or a scheduler that has just joined would get all new work for minutes.
        return place.conversations / (most_conversations + 4) + 2 * place.requests / (most_requests + 16)

    worst_crowding = max(map(crowding, places))

    def cost(place: Candidate) -> float:
        missing = longest - place.matched_tokens
        total = place.backlog_tokens + place.requests * RUNNING_REQUEST_COST + place.turnovers * REPLY_COST
        if not place.within_cap:
            total += EAGER_SHARE * (tokens - place.matched_tokens)
            total += 0 if returning and not missing else EAGER_BATCH_COST
        if returning:
            return total + missing * REPEAT_FACTOR + (0 if place.familiar else RUNNING_REQUEST_COST * 4)
        # Copying a shared prefix to one more rank serves all who branch from it, so they share the cost.
        total += missing * REPEAT_FACTOR / (1 + forks) ** 2
        return total + BALANCE_COST * (crowding(place) if place.within_cap else worst_crowding)

    return sorted(range(len(places)), key=lambda index: cost(places[index]))
