"""The page's own files. They hold no data, and so need no key."""

from pathlib import Path

from starlette.responses import PlainTextResponse

from gateway.http.browsers import refuse_other_hosts
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # No inline script, nothing from another host, and no frame around the Stop buttons.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# By route. They are read once, so that a gateway keeps serving its own page while it is being upgraded.
FILES = {
    "/" if path.suffix == ".html" else f"/status/{path.name}": PlainTextResponse(
        path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix]
    )
    for path in Path(__file__).with_name("page").iterdir()
    if path.suffix in _TYPES
}


async def page_file(services: Services, _: Model, exchange: Exchange) -> Response:
    if not services.keys.required and not services.settings.allow_open_access:
        refuse_other_hosts(exchange)
    return FILES[exchange.record.route]
