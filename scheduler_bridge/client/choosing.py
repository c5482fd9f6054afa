"""The routing decision: a cost for each rank, and the cheapest first.

Every cost is in prompt tokens: the time that prefilling so many would take. A rank costs the work that is
ahead of the request there, plus the part of the prompt that it lacks and another rank has. A returning
conversation is judged by that alone, so it stays with its cache. A new one also pays for how crowded the
rank is, so that conversations which share only a system prompt spread out.
"""

from collections.abc import Sequence
from typing import NamedTuple

RUNNING_REQUEST_COST = 32  # how much one more decoding request slows a step
REPLY_COST = 65_536  # how long a reply keeps its slot in an engine
REPEAT_FACTOR = 2  # a repeated prefill counts twice: it delays its own request, and those behind it
EAGER_SHARE = 0.25  # added to a prefill that runs without graphs
EAGER_BATCH_COST = 8_192  # such a prefill makes the rest of its batch run without graphs too
BALANCE_COST = 65_536  # the cost of joining the busiest rank instead of an unused one


class Candidate(NamedTuple):
    """One rank of one scheduler, as it stands for one request."""

    matched_tokens: int = 0  # the longest prefix of this prompt that it has been sent lately
    forks: int = 0  # other conversations that branched off where the match ends
    familiar: bool = False  # it had an earlier turn of this conversation
    backlog_tokens: int = 0  # tokens that it has yet to prefill
    requests: int = 0  # running or queued
    conversations: int = 0  # those that took a turn there lately
    queued_per_slot: float = 0.0  # how many replies, one after another, must end before it gets a slot
    within_cap: bool = True  # its prefill graphs hold this prompt


def queued_per_slot(requests: int, slots: int) -> float:
    """The queue's length for each slot, if one more request joined a scheduler that has `requests`."""
    return max(0, (requests + 1) / max(1, slots) - 1)


def choose(candidates: Sequence[Candidate], tokens: int) -> list[int]:
    """The indices of `candidates` for a prompt of `tokens`, best first. Ties keep their order."""
    longest = max(candidate.matched_tokens for candidate in candidates)
    holders = [candidate for candidate in candidates if candidate.matched_tokens == longest]
    forks = sum(candidate.forks for candidate in holders)
    # A conversation that rewrote its last turn is not familiar, but nobody else has used its prefix.
    returning = any(candidate.familiar for candidate in holders) or (not forks and 2 * longest > tokens)
    most_conversations = max(candidate.conversations for candidate in candidates)
    most_requests = max(candidate.requests for candidate in candidates)

    def crowding(candidate: Candidate) -> float:
        # Requests weigh more, or a scheduler that has just joined would get all new work for minutes.
        return candidate.conversations / (most_conversations + 4) + 2 * candidate.requests / (
            most_requests + 16
        )

    worst_crowding = max(map(crowding, candidates))

    def cost(candidate: Candidate) -> float:
        missing = longest - candidate.matched_tokens
        total = (
            candidate.backlog_tokens
            + candidate.requests * RUNNING_REQUEST_COST
            + candidate.queued_per_slot * REPLY_COST
        )
        if not candidate.within_cap:
            total += EAGER_SHARE * (tokens - candidate.matched_tokens)
            total += 0 if returning and not missing else EAGER_BATCH_COST
        if returning:
            return total + missing * REPEAT_FACTOR + (0 if candidate.familiar else RUNNING_REQUEST_COST * 4)
        # Copying a shared prefix to one more rank serves all who branch from it, so they share the cost.
        total += missing * REPEAT_FACTOR / (1 + forks) ** 2
        return total + BALANCE_COST * (crowding(candidate) if candidate.within_cap else worst_crowding)

    return sorted(range(len(candidates)), key=lambda index: cost(candidates[index]))
