"""How Codex is told that its conversation has outgrown the context, or that a call was cut off.

After the usual 400, or an incomplete response, its turn fails. After a completed response that does not
end the turn and reports more tokens than its window, it compacts its history and goes on.
"""

import msgspec
from starlette.responses import PlainTextResponse

from gateway.admission.decoding import decode_body
from gateway.api.responses.envelope import ResponseEnvelope, ResponseObject, usage_body
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.writer import ResponsesWriter
from gateway.conversation.turns import Assistant, Defaults
from gateway.errors import PromptTooLong, UnfinishedCall
from gateway.generation.generation import Generation, Usage
from gateway.generation.limits import TokenLimits
from gateway.http.exchange import EVENT_STREAM, Exchange, Response
from gateway.json_types import JsonObject
from gateway.threads import by_size
from scheduler_bridge.client.fleet import new_wire_id

# Codex may believe in a larger window than ours. Told a count within it, it would only repeat the request.
ABOVE_ANY_WINDOW = 2**24
SUMMARY_TOKENS = 16_384  # with the reasoning before it
# Without this header, Codex adds its own estimate of past `encrypted_content` to the usage that it is told.
HEADERS = ((b"x-reasoning-included", b"true"),)


class TurnMetadata(msgspec.Struct):
    request_kind: str = ""


def request_kind(exchange: Exchange) -> str:
    """Empty for another client."""
    try:
        return msgspec.json.decode(exchange.header(b"x-codex-turn-metadata"), type=TurnMetadata).request_kind
    except (msgspec.DecodeError, RecursionError):
        return ""


def max_tokens_to_summarize(limits: TokenLimits) -> int:
    """Codex drops items only until its request to compact is accepted, and fails if the summary is cut."""
    room = min(SUMMARY_TOKENS, limits.context_length // 8)
    return min(limits.context_length - room, limits.max_prompt_tokens)


async def ask_to_compact(exchange: Exchange, error: PromptTooLong, model: str) -> Response | None:
    """None where only the real error will do."""
    if not await _can_compact(exchange.body):
        return None
    exchange.record.note_error(error)
    envelope = ResponseEnvelope(new_wire_id(), ResponseObject(model))
    created = envelope.created()
    completed = envelope.event(
        "response.completed", response=_overflowed(envelope, [], Usage(error.tokens, 0, 0, 0))
    )
    return PlainTextResponse(created + completed, media_type=EVENT_STREAM.decode())


class CodexWriter(ResponsesWriter):
    """An incomplete response fails Codex's turn, so a call that a limit cuts is an error that it retries."""

    def _finished(self, output: list[JsonObject]) -> ResponseObject:
        if self._choice.finish == "length" and self._choice.in_call:
            raise UnfinishedCall
        return super()._finished(output)


class CompactingWriter(ResponsesWriter):
    """For a reply that only the end of the context can cut."""

    def _finished(self, output: list[JsonObject]) -> ResponseObject:
        if self._choice.finish == "length":
            whole = [item for item in output if "call_id" not in item or item["status"] == "completed"]
            return _overflowed(self._envelope, whole, self._generation.usage())
        return super()._finished(output)


async def should_compact_if_cut(
    exchange: Exchange, generation: Generation, context_length: int, *, is_next_turn: bool
) -> bool:
    """Not when a limit on output would cut the reply, or when compacting could not make much more room."""
    (choice,) = generation.choices
    room = context_length - len(choice.prompt_ids)
    if choice.request.sampling.max_tokens < room or room > context_length // 2:
        return False
    # A resumed request is known to hold earlier replies, so its body is not parsed again to see.
    return is_next_turn or await _can_compact(exchange.body)


def _overflowed(envelope: ResponseEnvelope, output: list[JsonObject], usage: Usage) -> ResponseObject:
    counts = usage_body(usage)
    counts["total_tokens"] = max(counts["total_tokens"], ABOVE_ANY_WINDOW)
    return envelope.end("completed", output=output, end_turn=False, usage=counts)


async def _can_compact(body: bytes) -> bool:
    """Compacting leaves only the user's messages. If those are too long, asking again would never end."""

    def read() -> bool:
        request, _ = decode_body(msgspec.json.Decoder(ResponsesRequest).decode, body)
        turns = request.conversation(Defaults(thinking=False)).turns
        return bool(request.stream) and any(isinstance(turn, Assistant) for turn in turns)

    return await by_size(len(body), read)
