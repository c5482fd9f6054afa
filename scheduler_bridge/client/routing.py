"""Which scheduler, and which of its ranks, should get a request: asking them, and then choosing."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from scheduler_bridge import ladder
from scheduler_bridge.client.choosing import Place, choose
from scheduler_bridge.client.link import Answer, Link
from scheduler_bridge.protocol import Ids, RankReport, Result, Submit, Trail, Welcome

# A scheduler answers in about a millisecond, or tens of them beside an engine that holds the GIL.
SURVEY_TIMEOUT_S = 0.5


class Route(NamedTuple):
    link: Link
    request: Submit  # with its rank and trail filled in


class _Sent(NamedTuple):
    """Running totals of what this gateway has routed to one rank."""

    requests: int = 0
    backlog_tokens: int = 0
    conversations: int = 0


class Router:
    def __init__(self, schedulers: int) -> None:
        self._alone = schedulers == 1
        self._sent: defaultdict[tuple[Link, int], _Sent] = defaultdict(_Sent)

    async def routes(
        self, links: list[Link], request: Submit, ids: Ids, conversation: str | None
    ) -> list[Route]:
        """The places to try, best first. Each of `links` is ready, has room, and fits the request."""
        has_choice = len(links) > 1 or (links[0].welcome and links[0].welcome.info.ranks > 1)
        if self._alone and not has_choice:
            return [Route(links[0], request)]
        name = ladder.name_digest(request.owner, conversation) if conversation else None
        request = replace(request, trail=Trail(ladder.climb(ids, request.cache_salt), name))
        if not has_choice:  # its trail still counts once the other schedulers are back
            return [Route(links[0], request)]

        before = self._sent.copy()
        answers = await _survey(links, request.trail)
        options = [
            (link, rank, place)
            for link in links
            if link.welcome
            for rank, place in self._places(link, link.welcome, answers.get(link), ids, before)
        ]
        # One that does not answer is the last resort. Shuffling keeps gateways from settling ties alike.
        routes = [Route(link, request) for link in links if link.lagging]
        if options := [option for option in options if not option[0].lagging]:
            random.shuffle(options)
            options = [options[index] for index in choose([place for *_, place in options], len(ids))]
            self._count(*options[0], len(ids))
            best_ranks: dict[Link, int] = {}
            for link, rank, _ in options:
                best_ranks.setdefault(link, rank)
            routes[:0] = [Route(link, _pinned(request, link, rank)) for link, rank in best_ranks.items()]
        return routes

    def _places(
        self,
        link: Link,
        welcome: Welcome,
        answer: Answer | None,
        ids: Ids,
        before: defaultdict[tuple[Link, int], _Sent],
    ) -> Iterator[tuple[int, Place]]:
        """A report knows of all that we sent before asking. A burst has sent more since, which is added."""
        reports = _reports(answer, link, welcome.info.ranks)
        since = [
            _Sent(*(now - then for now, then in zip(self._sent[link, rank], before[link, rank], strict=True)))
            for rank in range(len(reports))
        ]
        held = sum(each.requests for each in reports) + sum(each.requests for each in since)
        turnovers = max(0, (held + 1) / max(1, welcome.limits.max_running_requests) - 1)
        cap = welcome.info.graph_max_context
        for rank, (report, unseen) in enumerate(zip(reports, since, strict=True)):
            previous = ladder.continued(ids, report.matched_tokens, report.ends)
            place = Place(
                matched_tokens=previous[0] - 1 if previous else report.matched_tokens,
                forks=report.forks,
                familiar=bool(previous) or report.named,
                backlog_tokens=report.backlog_tokens + unseen.backlog_tokens,
                requests=report.requests + unseen.requests,
                conversations=report.conversations + unseen.conversations,
                turnovers=turnovers,
                within_cap=cap is None or len(ids) <= cap,
            )
            yield rank, place

    def _count(self, link: Link, rank: int, place: Place, tokens: int) -> None:
        sent = self._sent[link, rank]
        self._sent[link, rank] = _Sent(
            sent.requests + 1,
            sent.backlog_tokens + tokens - place.matched_tokens,
            sent.conversations + (not place.familiar),
        )


async def _survey(links: Sequence[Link], trail: Trail | None) -> dict[Link, Answer]:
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
        reports = msgspec.convert(answer.value if isinstance(answer, Result) else [], list[RankReport])
    except msgspec.ValidationError:
        reports = []
    if len(reports) == ranks:
        return reports
    load = link.load
    requests = max(link.open_streams, load.running_requests + load.queued_requests)
    return [RankReport(requests=requests // ranks, backlog_tokens=load.queued_tokens // ranks)] * ranks


def _pinned(request: Submit, link: Link, rank: int) -> Submit:
    return replace(request, rank=rank) if link.welcome and link.welcome.info.ranks > 1 else request
