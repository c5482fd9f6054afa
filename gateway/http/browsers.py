"""Keeping web pages, other than its own, away from a gateway that has no keys."""

import re

from gateway.errors import Forbidden
from gateway.http.exchange import Exchange
from scheduler_bridge.addresses import is_loopback

_LOCAL_HOST = re.compile(rb"(?:(?:[\w-]+\.)*localhost\.?|127\.[\d.]+|\[::1\])(?::\d+)?", re.IGNORECASE)
_STATUS_PAGE_ROUTES = ("/status", "/requests", "/usage", "/abort_request")


def refuse_web_pages(exchange: Exchange, *, any_host: bool) -> None:
    headers = exchange.headers
    if (
        headers.get(b"origin", b"").startswith((b"http", b"null"))
        or headers.get(b"sec-fetch-site", b"none") != b"none"
    ) and not _is_own_page(exchange, any_host=any_host):
        raise Forbidden("Origin: web pages may not use a gateway that has no keys; set --api-key")
    if not any_host:
        refuse_other_hosts(exchange)


def refuse_other_hosts(exchange: Exchange) -> None:
    """A page can reach this machine by a name of its own, or as 0.0.0.0, and then looks like our own page."""
    if not _LOCAL_HOST.fullmatch(exchange.headers.get(b"host", b"localhost")):
        server = exchange.scope.get("server")
        if server and is_loopback(server[0]):
            raise Forbidden("Host: not a local name; behind a proxy, set --api-key or --allow-open-access")


def _is_own_page(exchange: Exchange, *, any_host: bool) -> bool:
    headers = exchange.headers
    host, origin = headers.get(b"host", b"").lower(), headers.get(b"origin", b"").lower()
    # Anyone can point a name at this machine, so under such a name a page gets no more than ours needs.
    if not (_LOCAL_HOST.fullmatch(host) or exchange.record.route.startswith(_STATUS_PAGE_ROUTES)):
        return False
    site = headers.get(b"sec-fetch-site")  # browsers send it only over HTTPS and to localhost
    if origin in (b"http://" + host, b"https://" + host):
        return site in (None, b"same-origin")
    return site == b"same-origin" and (any_host or not origin)  # a proxy may have rewritten `Host`
