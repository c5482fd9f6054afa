"""Writing a Messages reply, and Anthropic's errors."""

from msgspec import Raw

from gateway.errors import RequestError
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation
from gateway.generation.reply_parts import PartSplitter, ReplyPart, parts
from gateway.http.exchange import to_json
from gateway.json_types import JsonObject
from gateway.reply.events import Event

# Nothing checks it, but some clients drop a thinking block without one when they replay it.
SIGNATURE = "forebay"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{%b:%b}}\n\n'
_DELTA_KEYS = {
    "thought": b'"type":"thinking_delta","thinking"',
    "text": b'"type":"text_delta","text"',
    "call": b'"type":"input_json_delta","partial_json"',
    "signature": b'"type":"signature_delta","signature"',
}


def error_body(error: RequestError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def sse_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


class MessagesWriter(PartSplitter):
    """Writes a generation as an Anthropic message, whole or as a stream of content block events."""

    def __init__(self, generation: Generation, model: str) -> None:
        super().__init__()
        self._generation, self._model = generation, model
        self._choice = generation.choices[0]

    def open(self) -> bytes:
        return sse_event("message_start", message=self._message([]))

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        return self.split(events)

    def keep_alive(self) -> bytes:
        return sse_event("ping")

    def close(self) -> bytes:
        return (
            self._close_part(ends_reply=True)
            + sse_event("message_delta", delta=self._ending(), usage=self._usage())
            + sse_event("message_stop")
        )

    def fail(self, error: RequestError) -> bytes:
        """Claude Code retries after an `overloaded_error`. After any other type it stops streaming."""
        return sse_event("error", error={"type": "overloaded_error", "message": str(error)})

    def whole(self) -> object:
        # A call that was cut off has no object to give as its input.
        found = [part for part in parts(self._choice.events) if part.kind != "call" or part.closed]
        return self._message([self._block(index, part) for index, part in enumerate(found)])

    def _on_start(self, part: ReplyPart) -> bytes:
        return sse_event(
            "content_block_start", index=self._index, content_block=self._block(self._index, part)
        )

    def _on_text(self, part: ReplyPart, text: str) -> bytes:
        return _DELTA % (self._index, _DELTA_KEYS[part.kind], to_json(text))

    def _on_end(self, part: ReplyPart, ends_reply: bool) -> bytes:
        if part.kind == "call" and ends_reply:
            return b""  # the call was cut off, and a client would run it if its block were stopped
        stop = sse_event("content_block_stop", index=self._index)
        if part.kind == "thought":
            return _DELTA % (self._index, _DELTA_KEYS["signature"], to_json(SIGNATURE)) + stop
        return stop

    def _block(self, index: int, part: ReplyPart) -> JsonObject:
        """A part with no text yet gives the empty block that a stream starts with."""
        text = part.text
        if part.kind == "thought":
            return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
        if part.kind == "text":
            return {"type": "text", "text": text}
        # Unique across a conversation: Claude Code drops a call whose id it has seen before.
        call_id = f"toolu_{self._generation.id[:20]}_{index}"
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": Raw(text or "{}")}

    def _message(self, content: list[JsonObject]) -> JsonObject:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> JsonObject:
        choice = self._choice
        if choice.finish != "stop":
            reason = "max_tokens" if choice.finish == "length" else choice.finish
            return {"stop_reason": reason, "stop_sequence": None}
        if choice.called_tools:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(choice.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> JsonObject:
        """The three input counts add up to the prompt. Cache reads are known from the first token on."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }
