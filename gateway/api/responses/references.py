"""Putting stored items in the place of `previous_response_id` and of `item_reference`.

The result is the body that a client would have sent with its whole history. Its `input` repeats the last
turn's byte for byte, so the turn resumes like any other, and no later step knows of stored responses.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.admission.decoding import decode
from gateway.admission.outline import Outliner
from gateway.admission.values import PART_LIMIT, check_part
from gateway.api.responses.ids import item_address, response_name
from gateway.api.responses.input_items import Item, decode_item
from gateway.api.responses.options import RefersToStored
from gateway.api.responses.request import ResponsesRequest
from gateway.conversation.parts import read_text
from gateway.errors import PreviousResponseNotFound
from gateway.history.reading import split
from gateway.history.spans import offset_in
from gateway.http.exchange import Exchange, Response, to_json
from gateway.model import Model
from gateway.services import Services
from gateway.state.responses import too_much_stored
from gateway.threads import by_size

Endpoint = Callable[[Services, Model, Exchange], Awaitable[Response]]

_NO_REASONING = b'{"type":"reasoning"}'
_known_fields = Outliner(ResponsesRequest, {}).outline
_decode_output = msgspec.json.Decoder(list[Raw]).decode


class _Body(NamedTuple):
    previous_id: str | None
    items: list[bytes | memoryview]
    references: dict[int, Item]  # by their index in `items`
    other_fields: dict[str, Raw]


def with_stored_items(endpoint: Endpoint) -> Endpoint:
    """For a route that reads a Responses request, and makes no response."""

    async def answer(services: Services, model: Model, exchange: Exchange) -> Response:
        try:
            return await endpoint(services, model, exchange)
        except RefersToStored:
            pass
        await fill_in(services, exchange)
        return await endpoint(services, model, exchange)

    return answer


async def fill_in(services: Services, exchange: Exchange) -> str | None:
    """Replace the exchange's body. Returns its `previous_response_id`, which the new one lacks."""
    store, owner, max_bytes = services.responses, exchange.key.name, services.settings.max_body_bytes
    body = await by_size(len(exchange.body), partial(_read, exchange.body))
    history: tuple[bytes, ...] = ()
    if body.previous_id:
        name = response_name(body.previous_id)
        if not (store and name and (found := await store.conversation(owner, name))):
            raise PreviousResponseNotFound("previous_response_id", body.previous_id)
        history = found
    addresses = filter(None, (item_address(read_text(item.id)) for item in body.references.values()))
    names = {name for name, _ in addresses}
    outputs = await store.outputs(owner, names, max_bytes) if store and names else {}
    size = len(exchange.body) + sum(map(len, history)) + sum(map(len, outputs.values()))
    services.bodies.replace(exchange, await by_size(size, partial(_join, body, history, outputs, max_bytes)))
    return body.previous_id


def _sent_items(source: bytes, items: list[Raw]) -> memoryview:
    """From the first item to the last, with the client's own white space between them."""
    return memoryview(source)[offset_in(source, items[0]) : offset_in(source, items[-1]) + len(items[-1])]


def user_message(text: str) -> bytes:
    """What an `input` that is a string stands for."""
    return to_json({"role": "user", "content": text})


def _read(body: bytes) -> _Body:
    request, source = split(ResponsesRequest, body)
    fields = _known_fields(source)
    fields.pop("input", None)
    fields.pop("previous_response_id", None)
    raws = request.items()
    decoded = (_item(raw, f"input[{index}]") for index, raw in enumerate(raws))
    references = {index: item for index, item in enumerate(decoded) if item.is_reference()}
    items: list[bytes | memoryview] = []
    if isinstance(request.input, str):
        items = [user_message(request.input)]
    elif raws:
        items = [memoryview(raw) for raw in raws] if references else [_sent_items(source, raws)]
    return _Body(request.previous_response_id, items, references, fields)


def _item(json: Raw, where: str) -> Item:
    check_part(json, where, PART_LIMIT)
    return decode(decode_item, json, where)


def _join(body: _Body, history: tuple[bytes, ...], outputs: dict[str, bytes], max_bytes: int) -> bytes:
    stored = {name: _decode_output(output) for name, output in outputs.items()}
    items = body.items
    for index, item in body.references.items():
        id = read_text(item.id)
        name, position = item_address(id) or ("", 0)
        if position < len(output := stored.get(name, ())):
            items[index] = memoryview(output[position])
        elif item.type == "reasoning":  # the conversation can go on without it
            items[index] = _NO_REASONING
        else:
            raise PreviousResponseNotFound(f"input[{index}].id", id)
    pieces = [piece for piece in (*history, *items) if piece]
    if sum(map(len, pieces)) > max_bytes:  # many references may name one long item
        raise too_much_stored(max_bytes)
    return to_json({"input": [Raw(piece) for piece in pieces], **body.other_fields})
