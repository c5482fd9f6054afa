"""The response object, and the stream events that carry it."""

import time
from collections.abc import Sequence

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from gateway.api.responses.ids import new_name
from gateway.generation.generation import Usage
from gateway.http.exchange import to_json
from gateway.json_types import JsonObject

EMPTY_LIST, EMPTY_OBJECT, PLAIN_TEXT = Raw(b"[]"), Raw(b"{}"), Raw(b'{"format":{"type":"text"}}')


class ResponseObject(Struct, tag_field="object", tag="response", gc=False):
    """Open Responses requires every field, stated by the client or not."""

    model: str
    id: str = ""
    created_at: int = 0
    completed_at: int | None = None
    status: str = "in_progress"
    output: Sequence[JsonObject] = ()
    error: JsonObject | None = None
    incomplete_details: JsonObject | None = None
    usage: JsonObject | None = None
    end_turn: bool | UnsetType = UNSET  # Codex's own

    # What it repeats of its request.
    previous_response_id: str | None = None
    store: bool = False
    instructions: str | None = None
    tools: Raw = EMPTY_LIST
    tool_choice: object = "auto"
    parallel_tool_calls: bool = True
    text: JsonObject | Raw = PLAIN_TEXT
    reasoning: JsonObject | None = None
    max_output_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    metadata: JsonObject | Raw = EMPTY_OBJECT
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    # What the gateway does, whatever was asked.
    truncation: str = "disabled"
    max_tool_calls: None = None
    top_logprobs: int = 0
    background: bool = False
    service_tier: str = "default"


class ResponseEnvelope:
    """One response's identity and state, and the numbering of its events."""

    def __init__(self, wire_id: str, response: ResponseObject) -> None:
        self.name, self.response = new_name(wire_id), response
        response.id, response.created_at = f"resp_{self.name}", int(time.time())
        self._sequence = -1

    def event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        data = to_json({"type": kind, "sequence_number": self._sequence, **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def created(self) -> bytes:
        return self.event("response.created", response=self.response)

    def in_progress(self) -> bytes:
        """It is also the keep-alive, so it omits the long fields."""
        short = replace(self.response, tools=EMPTY_LIST, instructions=None)
        return self.event("response.in_progress", response=short)

    def end(self, status: str, **fields: object) -> ResponseObject:
        completed_at = int(time.time()) if status == "completed" else None
        self.response = replace(self.response, status=status, completed_at=completed_at, **fields)
        return self.response


def usage_body(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
