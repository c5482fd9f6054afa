"""Letting the web pages of `--allow-origin` call the gateway. They need a key, like any other client."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.errors import excerpt
from gateway.http.direct import SCOPE_KEY
from scheduler_bridge.errors import StartupError

EXPOSED_HEADERS = ("request-id", "retry-after", "server-timing", "x-request-id", "x-should-retry")
_ORIGIN = re.compile(r"([a-z][a-z\d+.-]*)://([a-z\d._-]+|\[[\da-f:]+\])(:\d{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def allowing_origins(app: ASGIApp, typed: tuple[str, ...], *, has_keys: bool) -> ASGIApp:
    if not typed:
        return app
    if not has_keys:
        raise StartupError("--allow-origin needs --api-key or --api-keys-file: a web page must show a key")
    with_cors = CORSMiddleware(
        app,
        allow_origins=[read_origin(each) for each in typed],
        allow_methods=("*",),
        allow_headers=("*",),  # each SDK sends a dozen of its own
        expose_headers=EXPOSED_HEADERS,
    )

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if any(name == b"origin" for name, _ in scope["headers"]):
            scope.pop(SCOPE_KEY, None)  # a direct write would pass the middleware by
            await with_cors(scope, receive, send)
        else:
            await app(scope, receive, send)

    return answer


def read_origin(typed: str) -> str:
    """As a browser spells it."""
    if (text := typed.strip().lower()) == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text)):
        raise StartupError(
            f"--allow-origin: {excerpt(typed)} is not an origin such as https://chat.example.com, or *"
        )
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"
