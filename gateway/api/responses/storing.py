"""Storing a response as it ends, and the routes that get and delete one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.api.responses.envelope import EMPTY_LIST, ResponseEnvelope
from gateway.api.responses.ids import response_name
from gateway.api.responses.references import user_message
from gateway.api.responses.request import ResponsesRequest
from gateway.errors import NotFound, UnsupportedField, excerpt
from gateway.history.reading import Parsed
from gateway.history.spans import item_ends, offset_in
from gateway.http.exchange import Exchange, JsonResponse, Response, to_json
from gateway.model import Model
from gateway.services import Services
from gateway.state.chunks import SharedText
from gateway.state.database import StateUnavailable
from gateway.state.responses import ResponseStore, StoredResponse
from gateway.threads import by_size
from scheduler_bridge.background import start_task

logger = logging.getLogger("forebay.state")
EARLY_INPUT_BYTES = 64 * 1024  # a longer input is written while the model generates
MAX_CUTS = 256  # the last turn's input is sought at the ends of so many of the last items
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Storing:
    """One response's way into the store. A failed write loses the stored response, and not the reply."""

    def __init__(
        self,
        store: ResponseStore,
        exchange: Exchange,
        parsed: Parsed[ResponsesRequest],
        envelope: ResponseEnvelope,
    ) -> None:
        self._store, self._owner, self._envelope = store, exchange.key.name, envelope
        self._is_stored = False
        self._input: SharedText | None = None
        self._early_write: asyncio.Task[bool] | None = None
        text = _input_text(parsed)
        if len(text.data) < EARLY_INPUT_BYTES:
            self._input = text._replace(data=bytes(text.data))  # a view would hold the whole body
        else:
            self._early_write = start_task(_attempt(partial(store.begin, self._owner, envelope.name, text)))
            exchange.at_end(self._abandon)

    async def finish(self) -> None:
        """Await this before the response's end is sent, because the client may use its id at once."""
        if self._early_write:
            await self._early_write
        ended = self._envelope.response
        head = {"instructions": ended.instructions, "tools": ended.tools}
        rest = replace(ended, instructions=None, tools=EMPTY_LIST, output=())
        response = StoredResponse(to_json(head), to_json(ended.output), to_json(rest))
        put = partial(self._store.put, self._owner, self._envelope.name, self._input, response)
        self._is_stored = await _attempt(put)

    def _abandon(self) -> None:
        if self._early_write and not self._is_stored:
            self._early_write.cancel()
            start_task(_attempt(partial(self._store.abandon, self._envelope.name)))


async def stored_response(services: Services, model: Model, exchange: Exchange) -> Response:
    """`GET` and `DELETE /v1/responses/ID`."""
    id = f"resp_{exchange.request.path_params['name']}"
    store, owner, name = services.responses, exchange.key.name, response_name(id)
    if exchange.request.query_params.get("stream", "").lower() == "true":
        raise UnsupportedField("stream", "a stored response is returned whole")
    if store and name:
        if exchange.scope["method"] == "DELETE":
            if await store.delete(owner, name):
                return JsonResponse({"id": id, "object": "response", "deleted": True})
        elif found := await store.get(owner, name):
            return JsonResponse(await by_size(sum(map(len, found)), partial(_whole, found)))
    raise NotFound(f"response {excerpt(id)} is not stored: it never was, has expired, or was deleted")


def _whole(response: StoredResponse) -> bytes:
    head, rest = _decode_fields(response.head), _decode_fields(response.rest)
    return to_json({**rest, **head, "output": Raw(response.output)})


def _input_text(parsed: Parsed[ResponsesRequest]) -> SharedText:
    """All of a request's items as they were sent, with those that resuming has cut out of `source`."""
    request, body, source = parsed.request, parsed.body, parsed.source
    if not (items := request.items()):
        return SharedText(user_message(request.input) if isinstance(request.input, str) else b"")
    start, cut, last = offset_in(source, items[0]), len(body) - len(source), items[-MAX_CUTS:]
    at = offset_in(source, last[0])
    ends = item_ends(source, at, last, base=at - start + cut)
    resumed_at = [body.rindex(b"}", start, start + cut) + 1 - start] if cut else []
    return SharedText(memoryview(body)[start : start + ends[-1]], resumed_at + ends)


async def _attempt(write: Callable[[], Awaitable[None]]) -> bool:
    try:
        await write()
    except StateUnavailable:  # the database has logged why
        return False
    except Exception:
        logger.exception("storing a response failed")
        return False
    return True
