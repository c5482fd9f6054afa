"""The router: which scheduler, and which of its ranks, should get a request.

Each rank has a prefix cache of its own, so a request is cheapest on the rank that has seen the start of its
prompt, unless that rank is too busy. Gateways share nothing with each other. Instead, each scheduler
remembers what its ranks were sent, and tells any gateway that asks. For each request the router:

1. Hashes the prompt's prefixes (`prefix_hashes.py`). A growing conversation hashes only its new ids.
2. Sends a conversation back to its last rank, without asking, if no rank could beat it (`affinity.py`).
3. Otherwise sends the hashes to every scheduler in a cache query. Each rank reports how much of the
   prompt it has seen, and how much work it has.
4. Adds what this gateway has routed while it waited for the reports, and sorts the ranks by their cost
   (`choosing.py`).

The result is a list of destinations, best first, which `Fleet.place` tries until one accepts. With one
scheduler of one rank, all of this is skipped. A wrong guess costs time, and never changes the prompt.
"""

import asyncio
import random
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from scheduler_bridge.client.affinity import Affinity, stays
from scheduler_bridge.client.choosing import Candidate, choose, queued_per_slot
from scheduler_bridge.client.link import Answer, Link
from scheduler_bridge.prefix_hashes import PrefixHasher, continued, hash_count, name_digest
from scheduler_bridge.protocol import (
    CACHE_QUERY,
    CACHE_QUERY_ARGUMENT,
    Ids,
    PrefixHashes,
    RankReport,
    RpcResult,
    Submit,
)

# Ample for a scheduler whose engine holds the GIL, and short beside prefilling a conversation again.
CACHE_QUERY_TIMEOUT_S = 0.5
RECENT_FORKS = 64
MAX_CONVERSATIONS = 1024  # each has up to 20 KB of prefix hashes


class Destination(NamedTuple):
    link: Link
    request: Submit  # with its rank and prefix hashes filled in


class _Option(NamedTuple):
    link: Link
    rank: int | None  # None for a scheduler's only one
    candidate: Candidate
    matched_hash: int  # of the longest prefix that this rank has seen


class _Sent(NamedTuple):
    """Running totals of what this gateway has routed to one rank."""

    requests: int = 0
    backlog_tokens: int = 0
    conversations: int = 0


@dataclass(slots=True)
class _Conversation:
    """What is kept between the turns that share a prompt buffer."""

    hasher: PrefixHasher
    affinity: Affinity | None = None


_Totals = dict[tuple[Link, int], _Sent]


class Router:
    """Orders the schedulers for each of one gateway's requests.

    A report covers what was sent before the cache query, but a burst sends more before the answer arrives.
    So the router adds what it has routed meanwhile, or a whole burst would go to the same idle rank.
    """

    def __init__(self, schedulers: int) -> None:
        self._alone = schedulers == 1
        self._sent: _Totals = {}
        # The prefix hashes at which new conversations branched off, latest first.
        self._forks: deque[int] = deque(maxlen=RECENT_FORKS)
        self._fork_count = 0
        self._conversations: OrderedDict[tuple[int, str | None], _Conversation] = OrderedDict()

    def follow(self, links: Sequence[Link]) -> None:
        """The fleet's links have changed."""
        self._alone = len(links) == 1
        self._sent = {rank: sent for rank, sent in self._sent.items() if rank[0] in links}

    async def routes(
        self, links: list[Link], request: Submit, ids: Ids, conversation: str | None
    ) -> list[Destination]:
        """The destinations to try, best first. Each of `links` is ready, has room, and fits the request."""
        has_choice = len(links) > 1 or (links[0].welcome and links[0].welcome.info.ranks > 1)
        if self._alone and not has_choice:
            return [Destination(links[0], request)]
        name = name_digest(request.owner, conversation) if conversation else None
        kept = self._conversation(request)
        prefix_hashes = PrefixHashes(kept.hasher.hashes(ids), name)
        if not has_choice:  # send the hashes anyway, so that it is found once the other schedulers are back
            return [Destination(links[0], replace(request, prefix_hashes=prefix_hashes))]

        last = kept.affinity
        if (
            last
            and request.buffer_number is not None
            and last.link in links
            and stays(last, request.buffer_number, len(ids))
        ):
            kept.affinity = last._replace(turns_without_query=last.turns_without_query + 1)
            self._add_sent(
                (last.link, last.rank or 0), len(ids) - last.link.accepted_tokens(request.buffer_number), 0
            )
            others = [(link, _any_rank(link)) for link in links if link is not last.link]
            random.shuffle(others)
            targets = [(last.link, last.rank), *others]
            return [
                Destination(link, replace(request, rank=rank, prefix_hashes=prefix_hashes))
                for link, rank in targets
            ]

        before, forks_before = self._sent.copy(), self._fork_count
        answers = await _query_caches(links, prefix_hashes)
        forks = list(islice(self._forks, self._fork_count - forks_before))
        options = [
            option
            for link in links
            for option in self._options(link, answers.get(link), prefix_hashes, ids, before, forks)
        ]
        random.shuffle(options)  # so that gateways do not all break a tie the same way
        # A scheduler that does not answer is the last resort.
        silent = [each for each in options if each.link.lagging]
        options = [each for each in options if not each.link.lagging]
        if options:
            options = [options[index] for index in choose([each.candidate for each in options], len(ids))]
            self._note_routed(options[0], len(ids))
            kept.affinity = _affinity(*options)
        best_ranks: dict[Link, int | None] = {}
        for option in options + silent:
            best_ranks.setdefault(option.link, option.rank)
        return [
            Destination(link, replace(request, rank=rank, prefix_hashes=prefix_hashes))
            for link, rank in best_ranks.items()
        ]

    def _conversation(self, request: Submit) -> _Conversation:
        if request.buffer_number is None:
            return _Conversation(PrefixHasher(request.cache_salt))
        key = request.buffer_number, request.cache_salt
        kept = self._conversations.pop(key, None) or _Conversation(PrefixHasher(request.cache_salt))
        self._conversations[key] = kept
        if len(self._conversations) > MAX_CONVERSATIONS:
            self._conversations.popitem(last=False)
        return kept

    def _options(
        self,
        link: Link,
        answer: Answer | None,
        prefix_hashes: PrefixHashes,
        ids: Ids,
        before: _Totals,
        forks: list[int],
    ) -> Iterator[_Option]:
        if link.welcome is None:
            return
        ranks, cap = link.welcome.info.ranks, link.welcome.info.graph_max_context
        reports = _reports(answer, link, ranks)
        since = [
            _Sent(*map(int.__sub__, self._sent.get(key, _Sent()), before.get(key, _Sent())))
            for key in ((link, rank) for rank in range(ranks))
        ]
        held = sum(each.requests for each in reports) + sum(each.requests for each in since)
        queue_depth = queued_per_slot(held, link.welcome.limits.max_running_requests)
        for rank, (report, unseen) in enumerate(zip(reports, since, strict=True)):
            matched_tokens = min(report.matched_tokens, len(ids) - 1)
            matched_hash = prefix_hashes.hashes[hash_count(matched_tokens + 1) - 1]
            previous = continued(ids, matched_tokens, report.ends)
            candidate = Candidate(
                matched_tokens=previous[0] - 1 if previous else matched_tokens,
                forks=report.forks + forks.count(matched_hash),
                familiar=bool(previous) or report.named,
                backlog_tokens=report.backlog_tokens + unseen.backlog_tokens,
                requests=report.requests + unseen.requests,
                conversations=report.conversations + unseen.conversations,
                queued_per_slot=queue_depth,
                within_cap=cap is None or len(ids) <= cap,
            )
            yield _Option(link, rank if ranks > 1 else None, candidate, matched_hash)

    def _note_routed(self, chosen: _Option, tokens: int) -> None:
        candidate = chosen.candidate
        self._add_sent(
            (chosen.link, chosen.rank or 0), tokens - candidate.matched_tokens, not candidate.familiar
        )
        if not candidate.familiar:
            self._forks.appendleft(chosen.matched_hash)
            self._fork_count += 1

    def _add_sent(self, key: tuple[Link, int], new_tokens: int, conversations: int) -> None:
        sent = self._sent.get(key, _Sent())
        self._sent[key] = _Sent(
            sent.requests + 1, sent.backlog_tokens + max(0, new_tokens), sent.conversations + conversations
        )


def _affinity(chosen: _Option, *others: _Option) -> Affinity | None:
    shared_tokens = max((each.candidate.matched_tokens for each in others), default=0)
    welcome = chosen.link.welcome
    return Affinity(chosen.link, welcome.instance, chosen.rank, shared_tokens) if welcome else None


def _any_rank(link: Link) -> int | None:
    ranks = link.welcome.info.ranks if link.welcome else 1
    return random.randrange(ranks) if ranks > 1 else None


async def _query_caches(links: Sequence[Link], prefix_hashes: PrefixHashes) -> dict[Link, Answer]:
    """Ask all at once. A scheduler that lets the time run out is not asked again until it speaks."""
    with ExitStack() as stack:
        asked = {
            link: stack.enter_context(link.calling(CACHE_QUERY, **{CACHE_QUERY_ARGUMENT: prefix_hashes}))
            for link in links
            if not link.lagging
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=CACHE_QUERY_TIMEOUT_S)
    for link, answer in asked.items():
        if not answer.done():
            link.lagging = True
    return {link: answer.result() for link, answer in asked.items() if answer.done()}


def _reports(answer: Answer | None, link: Link, ranks: int) -> list[RankReport]:
    """One report for each rank. Without a usable answer, they are estimated from the last heartbeat."""
    try:
        reports = msgspec.convert(answer.value if isinstance(answer, RpcResult) else [], list[RankReport])
    except msgspec.ValidationError:
        reports = []
    if len(reports) == ranks:
        return reports
    estimate = RankReport(requests=link.requests // ranks, backlog_tokens=link.load.queued_tokens // ranks)
    return [estimate] * ranks
