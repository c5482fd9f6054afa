"""Which scheduler, and which of its ranks, should get a request: asking them, and then choosing."""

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

from scheduler_bridge import prefix_hashes
from scheduler_bridge.client.affinity import Affinity, stays
from scheduler_bridge.client.choosing import Candidate, choose
from scheduler_bridge.client.link import Answer, Link
from scheduler_bridge.protocol import Ids, PrefixHashes, RankReport, RpcResult, Submit

# Ample for a scheduler whose engine holds the GIL, and short beside prefilling a conversation again.
SURVEY_TIMEOUT_S = 0.5
RECENT_FORKS = 64
MAX_CONVERSATIONS = 1024  # each has up to 20 KB of digests


class Destination(NamedTuple):
    link: Link
    request: Submit  # with its rank and trail filled in


class _Option(NamedTuple):
    link: Link
    rank: int | None  # None for a scheduler's only one
    place: Candidate
    rung: int  # the digest of the highest that it knows


class _Sent(NamedTuple):
    """Running totals of what this gateway has routed to one rank."""

    requests: int = 0
    backlog_tokens: int = 0
    conversations: int = 0


@dataclass(slots=True)
class _Conversation:
    """What is kept between the turns of a lineage."""

    digests: prefix_hashes.GrowingLadder
    affinity: Affinity | None = None


_Totals = dict[tuple[Link, int], _Sent]


class Router:
    """A report knows of all that was sent before the question, but a burst sends more before the answer.

    So the router adds what it has routed meanwhile, or a whole burst would go to the same idle place.
    """

    def __init__(self, schedulers: int) -> None:
        self._alone = schedulers == 1
        self._sent: _Totals = {}
        self._forks: deque[int] = deque(maxlen=RECENT_FORKS)  # where new conversations branched, latest first
        self._fork_count = 0
        self._conversations: OrderedDict[tuple[int, str | None], _Conversation] = OrderedDict()

    async def routes(
        self, links: list[Link], request: Submit, ids: Ids, conversation: str | None
    ) -> list[Destination]:
        """The places to try, best first. Each of `links` is ready, has room, and fits the request."""
        has_choice = len(links) > 1 or (links[0].welcome and links[0].welcome.info.ranks > 1)
        if self._alone and not has_choice:
            return [Destination(links[0], request)]
        name = prefix_hashes.name_digest(request.owner, conversation) if conversation else None
        kept = self._conversation(request)
        trail = PrefixHashes(kept.digests.climb(ids), name)
        if not has_choice:  # its trail still counts once the other schedulers are back
            return [Destination(links[0], replace(request, trail=trail))]

        last = kept.affinity
        if (
            last
            and request.lineage is not None
            and last.link in links
            and stays(last, request.lineage, len(ids))
        ):
            kept.affinity = last._replace(turns_unasked=last.turns_unasked + 1)
            self._add_sent(
                (last.link, last.rank or 0), len(ids) - last.link.accepted_tokens(request.lineage), 0
            )
            others = [(link, _any_rank(link)) for link in links if link is not last.link]
            random.shuffle(others)
            places = [(last.link, last.rank), *others]
            return [Destination(link, replace(request, rank=rank, trail=trail)) for link, rank in places]

        before, forks_before = self._sent.copy(), self._fork_count
        answers = await _survey(links, trail)
        forks = list(islice(self._forks, self._fork_count - forks_before))
        options = [
            option
            for link in links
            for option in self._options(link, answers.get(link), trail, ids, before, forks)
        ]
        random.shuffle(options)  # or all gateways would settle a tie alike
        # A scheduler that does not answer is the last resort.
        silent = [each for each in options if each.link.lagging]
        options = [each for each in options if not each.link.lagging]
        if options:
            options = [options[index] for index in choose([each.place for each in options], len(ids))]
            self._count(options[0], len(ids))
            kept.affinity = _affinity(*options)
        best_ranks: dict[Link, int | None] = {}
        for option in options + silent:
            best_ranks.setdefault(option.link, option.rank)
        return [
            Destination(link, replace(request, rank=rank, trail=trail)) for link, rank in best_ranks.items()
        ]

    def _conversation(self, request: Submit) -> _Conversation:
        if request.lineage is None:
            return _Conversation(prefix_hashes.GrowingLadder(request.cache_salt))
        key = request.lineage, request.cache_salt
        kept = self._conversations.pop(key, None) or _Conversation(
            prefix_hashes.GrowingLadder(request.cache_salt)
        )
        self._conversations[key] = kept
        if len(self._conversations) > MAX_CONVERSATIONS:
            self._conversations.popitem(last=False)
        return kept

    def _options(
        self,
        link: Link,
        answer: Answer | None,
        trail: PrefixHashes,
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
        turnovers = max(0, (held + 1) / max(1, link.welcome.limits.max_running_requests) - 1)
        for rank, (report, unseen) in enumerate(zip(reports, since, strict=True)):
            matched_tokens = min(report.matched_tokens, len(ids) - 1)
            rung = trail.rungs[prefix_hashes.rung_count(matched_tokens + 1) - 1]
            previous = prefix_hashes.continued(ids, matched_tokens, report.ends)
            place = Candidate(
                matched_tokens=previous[0] - 1 if previous else matched_tokens,
                forks=report.forks + forks.count(rung),
                familiar=bool(previous) or report.named,
                backlog_tokens=report.backlog_tokens + unseen.backlog_tokens,
                requests=report.requests + unseen.requests,
                conversations=report.conversations + unseen.conversations,
                turnovers=turnovers,
                within_cap=cap is None or len(ids) <= cap,
            )
            yield _Option(link, rank if ranks > 1 else None, place, rung)

    def _count(self, chosen: _Option, tokens: int) -> None:
        place = chosen.place
        self._add_sent((chosen.link, chosen.rank or 0), tokens - place.matched_tokens, not place.familiar)
        if not place.familiar:
            self._forks.appendleft(chosen.rung)
            self._fork_count += 1

    def _add_sent(self, key: tuple[Link, int], new_tokens: int, conversations: int) -> None:
        sent = self._sent.get(key, _Sent())
        self._sent[key] = _Sent(
            sent.requests + 1, sent.backlog_tokens + max(0, new_tokens), sent.conversations + conversations
        )


def _affinity(chosen: _Option, *others: _Option) -> Affinity | None:
    shared_tokens = max((each.place.matched_tokens for each in others), default=0)
    welcome = chosen.link.welcome
    return Affinity(chosen.link, welcome.instance, chosen.rank, shared_tokens) if welcome else None


def _any_rank(link: Link) -> int | None:
    ranks = link.welcome.info.ranks if link.welcome else 1
    return random.randrange(ranks) if ranks > 1 else None


async def _survey(links: Sequence[Link], trail: PrefixHashes) -> dict[Link, Answer]:
    """Ask all at once. A scheduler that lets the time run out is not asked again until it speaks."""
    with ExitStack() as stack:
        asked = {
            link: stack.enter_context(link.calling("survey", trail=trail))
            for link in links
            if not link.lagging
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=SURVEY_TIMEOUT_S)
    for link, answer in asked.items():
        if not answer.done():
            link.lagging = True
    return {link: answer.result() for link, answer in asked.items() if answer.done()}


def _reports(answer: Answer | None, link: Link, ranks: int) -> list[RankReport]:
    """A scheduler that does not know the call is judged by its heartbeat."""
    try:
        reports = msgspec.convert(answer.value if isinstance(answer, RpcResult) else [], list[RankReport])
    except msgspec.ValidationError:
        reports = []
    if len(reports) == ranks:
        return reports
    load = link.load
    requests = max(link.open_streams, load.running_requests + load.queued_requests)
    return [RankReport(requests=requests // ranks, backlog_tokens=load.queued_tokens // ranks)] * ranks
