"""How Codex is told that its conversation has outgrown the context.

After the usual 400 its turn fails. After an empty response that does not end the turn and reports
more tokens than its window, it compacts its history and goes on.
"""

import msgspec

from gateway.api.decoding import decode_body
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.writer import Envelope, usage_body
from gateway.errors import PromptTooLong
from gateway.generation.generation import Usage
from gateway.http.exchange import EVENT_STREAM, Exchange, Whole
from gateway.prompt.conversation import Assistant, Defaults
from gateway.threads import by_size
from scheduler_bridge.client.fleet import new_wire_id

# Codex may believe in a larger window than ours. Told a count within it, it would only repeat the request.
ABOVE_ANY_WINDOW = 2**24


class TurnMetadata(msgspec.Struct):
    request_kind: str = ""


async def ask_to_compact(exchange: Exchange, error: PromptTooLong, model: str) -> Whole | None:
    """None for another client, and for Codex where only the real error will do."""
    try:
        metadata = msgspec.json.decode(exchange.header(b"x-codex-turn-metadata"), type=TurnMetadata)
    except (msgspec.DecodeError, RecursionError):
        return None
    # A request to compact that is itself too long needs the 400: Codex then drops an item and tries again.
    if metadata.request_kind != "turn" or not await by_size(
        len(exchange.body), lambda: _can_compact(exchange.body)
    ):
        return None
    exchange.record.error = error.code
    envelope = Envelope(new_wire_id(), model, echo={})
    usage = usage_body(Usage(error.tokens, 0, 0, 0)) | {"total_tokens": max(error.tokens, ABOVE_ANY_WINDOW)}
    created = envelope.event("response.created", response=envelope.response("in_progress"))
    completed = envelope.event(
        "response.completed", response=envelope.response("completed", end_turn=False, usage=usage)
    )
    return Whole(created + completed, EVENT_STREAM)


def _can_compact(body: bytes) -> bool:
    """Compacting leaves only the user's messages. If those are too long, asking again would never end."""
    request, _ = decode_body(msgspec.json.Decoder(ResponsesRequest).decode, body)
    turns = request.conversation(Defaults(thinking=False)).turns
    return bool(request.stream) and any(isinstance(turn, Assistant) for turn in turns)
