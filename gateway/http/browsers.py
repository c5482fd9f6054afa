"""Keeping web pages away from a gateway that has no keys."""

import re

from gateway.errors import Forbidden
from gateway.http.exchange import Exchange
from scheduler_bridge.addresses import is_loopback

_LOCAL_HOST = re.compile(rb"(?:(?:[\w-]+\.)*localhost\.?|127\.[\d.]+|\[::1\])(?::\d+)?", re.IGNORECASE)


def refuse_web_pages(exchange: Exchange, *, any_host: bool) -> None:
    headers = exchange.headers
    if (
        headers.get(b"origin", b"").startswith((b"http", b"null"))
        or headers.get(b"sec-fetch-site", b"none") != b"none"
    ):
        raise Forbidden("Origin: web pages may not use a gateway that has no keys; set --api-key")
    # A page can reach this machine by a name of its own, or as 0.0.0.0, and then a GET has neither header.
    if not any_host and not _LOCAL_HOST.fullmatch(headers.get(b"host", b"localhost")):
        server = exchange.scope.get("server")
        if server and is_loopback(server[0]):
            raise Forbidden("Host: not a local name; behind a proxy, set --api-key or --allow-open-access")
