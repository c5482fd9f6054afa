"""Which scheduler, and which of its ranks, should get a request."""

from typing import NamedTuple

from scheduler_bridge.client.link import Link
from scheduler_bridge.protocol import Ids, Submit


class Route(NamedTuple):
    link: Link
    request: Submit  # with its rank filled in


class Router:
    async def routes(
        self, links: list[Link], request: Submit, ids: Ids, conversation: str | None
    ) -> list[Route]:
        """The places to try, best first. Each of `links` is ready, has room, and fits the request."""
        return [Route(link, request) for link in sorted(links, key=lambda link: link.open_streams)]
