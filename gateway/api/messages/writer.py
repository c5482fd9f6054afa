"""Writing a Messages reply, and Anthropic's errors."""

from typing import Any

from msgspec import Raw

from gateway.errors import RequestError
from gateway.generation.choice import Choice, ReplyPart, parts
from gateway.generation.generation import Generation
from gateway.http.exchange import to_json
from gateway.reply.events import CallArguments, CallEnd, CallStart, Event, Thought

Json = dict[str, Any]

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


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


class MessagesWriter:
    def __init__(self, generation: Generation, model: str) -> None:
        self._generation, self._model = generation, model
        self._choice = generation.choices[0]
        self._index = -1  # of the latest block
        self._open: str | None = None  # that block's kind, until it is stopped

    def open(self) -> bytes:
        return _event("message_start", message=self._message([]))

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, CallStart):
                frames.append(self._start(ReplyPart("call", event.name)))
            elif isinstance(event, CallEnd):
                frames.append(self._stop())
            elif isinstance(event, CallArguments):
                frames.append(self._delta("call", event.text))
            else:
                is_thought = isinstance(event, Thought)
                if self._open != ("thought" if is_thought else "text"):
                    frames.append(self._start(ReplyPart("thought" if is_thought else "text")))
                frames.append(self._delta("thought" if is_thought else "text", event.text))
        return b"".join(frames)

    def keep_alive(self) -> bytes:
        return _event("ping")

    def close(self) -> bytes:
        # A call that was cut off is not stopped, as the whole reply leaves it out: a client would run it.
        if self._open == "call":
            self._open = None
        return (
            self._stop()
            + _event("message_delta", delta=self._ending(), usage=self._usage())
            + _event("message_stop")
        )

    def fail(self, error: RequestError) -> bytes:
        """Claude Code repeats the request after this type; after any other it stops streaming."""
        return _event("error", error={"type": "overloaded_error", "message": str(error)})

    def whole(self) -> object:
        # A call that was cut off has no object to give as its input.
        found = [part for part in parts(self._choice.events) if part.kind != "call" or part.closed]
        return self._message([self._block(index, part) for index, part in enumerate(found)])

    def _start(self, part: ReplyPart) -> bytes:
        stop = self._stop()
        self._index, self._open = self._index + 1, part.kind
        return stop + _event(
            "content_block_start", index=self._index, content_block=self._block(self._index, part)
        )

    def _delta(self, kind: str, text: str) -> bytes:
        return _DELTA % (self._index, _DELTA_KEYS[kind], to_json(text))

    def _stop(self) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        signature = self._delta("signature", SIGNATURE) if kind == "thought" else b""
        return signature + _event("content_block_stop", index=self._index)

    def _block(self, index: int, part: ReplyPart) -> Json:
        """Of a part with no text yet, the empty block that a stream starts with."""
        text = part.text
        if part.kind == "thought":
            return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
        if part.kind == "text":
            return {"type": "text", "text": text}
        # Unique across a conversation: Claude Code drops a call whose id it has seen before.
        call_id = f"toolu_{self._generation.id[:20]}_{index}"
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": Raw(text or "{}")}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self._generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        choice = self._choice
        if choice.finish != "stop":
            return {"stop_reason": choice.finish and "max_tokens", "stop_sequence": None}
        if choice.called_tools:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(choice.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """The three input counts add up to the prompt. Cache reads are known from the first token on."""
        usage = self._generation.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }
