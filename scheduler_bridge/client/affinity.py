"""Keeping a growing conversation on its rank, without a cache query at each turn.

A cache query costs a round trip, which is a fifth of the gateway's time for a later turn. Its answer is
nearly always to stay, because few queues take as long as prefilling the conversation again. So the router
notes where it sent each conversation, and how much of it the other ranks held. If that rank, at the load
last heard, would beat even an idle rank, the query is skipped.
"""

from typing import NamedTuple

from scheduler_bridge.client.choosing import Candidate, choose, queued_per_slot
from scheduler_bridge.client.link import Link

# Another gateway may have moved the conversation, and only a cache query shows that.
MAX_TURNS_WITHOUT_QUERY = 8


class Affinity(NamedTuple):
    """Where a conversation's last turn was sent."""

    link: Link
    instance: str
    rank: int | None
    shared_tokens: int  # the longest prefix of it that any other rank held
    turns_without_query: int = 0


def stays(affinity: Affinity, buffer_number: int, tokens: int) -> bool:
    """Whether the next turn, of `tokens`, can go to the same rank without a cache query."""
    link = affinity.link
    welcome, load, known = link.welcome, link.load, min(link.accepted_tokens(buffer_number), tokens)
    if (
        affinity.turns_without_query >= MAX_TURNS_WITHOUT_QUERY
        or welcome is None
        or welcome.instance != affinity.instance
        or link.lagging
        or load.backlog_tokens is None  # an older scheduler reports its backlog only to a cache query
        or load.held_requests is not None  # only a query shows whether it still has its place in the cache
        or known <= affinity.shared_tokens
    ):
        return False
    requests = link.requests
    cap = welcome.info.graph_max_context
    here = Candidate(
        matched_tokens=known,
        familiar=True,
        backlog_tokens=load.backlog_tokens,
        requests=requests,
        queued_per_slot=queued_per_slot(requests, welcome.limits.max_running_requests),
        within_cap=cap is None or tokens <= cap,
    )
    return choose([here, Candidate(matched_tokens=affinity.shared_tokens)], tokens)[0] == 0
