"""`POST /abort_request` with a `key`, or with an `id` from `GET /requests`."""

import re

from gateway.api.status.viewing import visible_key
from gateway.errors import Forbidden, NotFound, excerpt
from gateway.http.exchange import Exchange
from gateway.services import Services

_ID = re.compile("[0-9a-f]{32}")


async def stop_key(services: Services, exchange: Exchange, name: str) -> int:
    if visible_key(exchange) not in (None, name):
        raise Forbidden("key: only an admin key may stop another key's requests")
    if all(key.name != name for key in services.keys):
        raise NotFound(f"key: no key is named {excerpt(name)}")
    return await services.live.stop(key=name, request=None)


async def stop_request(services: Services, exchange: Exchange, request: str) -> int:
    """To a key that is no admin's, another key's request does not exist."""
    if _ID.fullmatch(request) and await services.live.stop(key=visible_key(exchange), request=request):
        return 1
    raise NotFound("id: no live request has it; see GET /requests")
