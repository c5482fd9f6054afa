"""Keeping a growing conversation where it is, without asking every scheduler at each turn.

A survey costs a round trip, which is a fifth of a next turn. And its answer is nearly always the same:
stay, because no queue is as long as prefilling the conversation again. So the router notes where it sent
each lineage, and how much of it the other places held. If that place would win even against an idle rival,
by the load last heard, nobody is asked.
"""

from typing import NamedTuple

from scheduler_bridge.client.choosing import Candidate, choose
from scheduler_bridge.client.link import Link

# Another gateway may have moved the conversation, and only a survey shows that.
MAX_TURNS_UNASKED = 8


class Affinity(NamedTuple):
    """Where a lineage's last turn was sent."""

    link: Link
    instance: str
    rank: int | None
    shared_tokens: int  # the most that any other place held of it
    turns_unasked: int = 0


def stays(affinity: Affinity, lineage: int, tokens: int) -> bool:
    link = affinity.link
    welcome, load, known = link.welcome, link.load, min(link.accepted_tokens(lineage), tokens)
    if (
        affinity.turns_unasked >= MAX_TURNS_UNASKED
        or welcome is None
        or welcome.instance != affinity.instance
        or link.lagging
        or load.backlog_tokens is None  # an older scheduler tells it only in a survey
        or known <= affinity.shared_tokens
    ):
        return False
    requests = max(link.open_streams, load.running_requests + load.queued_requests)
    cap = welcome.info.graph_max_context
    here = Candidate(
        matched_tokens=known,
        familiar=True,
        backlog_tokens=load.backlog_tokens,
        requests=requests,
        turnovers=max(0, (requests + 1) / max(1, welcome.limits.max_running_requests) - 1),
        within_cap=cap is None or tokens <= cap,
    )
    return choose([here, Candidate(matched_tokens=affinity.shared_tokens)], tokens)[0] == 0
