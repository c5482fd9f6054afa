"""Writing a Responses reply."""

import time

from gateway.api.responses.items import content_part, output_item
from gateway.conversation.turns import Tool
from gateway.errors import RequestError
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation, Usage
from gateway.generation.reply_parts import PartSplitter, ReplyPart, parts
from gateway.http.exchange import to_json
from gateway.json_types import JsonObject
from gateway.reply.events import Event

# For each type of item, the stem of its `delta` and `done` events, and the field that `done` fills.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseEnvelope:
    """One response's identity, and the numbering of its events."""

    def __init__(self, id: str, model: str, echo: JsonObject) -> None:
        """`echo` is what a response repeats of its request."""
        self._identity = {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **echo,
        }
        self._sequence = -1

    def event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        data = to_json({"type": kind, "sequence_number": self._sequence, **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)

    def response(self, status: str, **fields: object) -> JsonObject:
        empty = {"output": (), "error": None, "incomplete_details": None, "usage": None}
        return {**self._identity, "status": status, **empty, **fields}


def usage_body(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponsesWriter(PartSplitter):
    """Writes a generation as an OpenAI response, whole or as a stream of output item events."""

    def __init__(self, generation: Generation, model: str, tools: dict[str, Tool], echo: JsonObject) -> None:
        """`tools` maps the names that the model writes to the declared tools."""
        super().__init__()
        self._generation, self._tools = generation, tools
        self._choice = generation.choices[0]
        self._envelope = ResponseEnvelope(generation.id, model, echo)
        self._output: list[JsonObject] = []  # the items that have ended
        self._type = ""  # of the open item
        self._item_fields: JsonObject = {}  # the fields by which an event names the open item

    def open(self) -> bytes:
        response = self._envelope.response("in_progress")
        return self._envelope.event("response.created", response=response) + self.keep_alive()

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        return self.split(events)

    def keep_alive(self) -> bytes:
        """An event, because SSE comments do not reset Codex's idle timer. It omits the long tool list."""
        response = self._envelope.response("in_progress", tools=())
        return self._envelope.event("response.in_progress", response=response)

    def close(self) -> bytes:
        data = self._close_part(ends_reply=True)
        response = self._finished(self._output)
        return data + self._envelope.event(f"response.{response['status']}", response=response)

    def fail(self, error: RequestError) -> bytes:
        """Codex repeats the request after this code."""
        failure = {"code": "server_error", "message": str(error)}
        response = self._envelope.response("failed", output=self._output, error=failure)
        return self._envelope.event("response.failed", response=response)

    def whole(self) -> object:
        found = parts(self._choice.events)
        return self._finished(
            [
                self._item(index, part, self._status(part, index == len(found) - 1))
                for index, part in enumerate(found)
            ]
        )

    def _on_start(self, part: ReplyPart) -> bytes:
        index = self._index
        item = self._item(index, part, "in_progress")
        self._type = item["type"]
        self._item_fields = {"item_id": item["id"], "output_index": index}
        data = self._envelope.event("response.output_item.added", output_index=index, item=item)
        if part.kind != "call":
            self._item_fields["content_index"] = 0
            data += self._envelope.event(
                "response.content_part.added", **self._item_fields, part=content_part(part)
            )
        return data

    def _on_text(self, part: ReplyPart, text: str) -> bytes:
        part.pieces.append(text)
        # A custom tool's text lies inside JSON, and is sent once that is whole. A search has no deltas.
        is_held = self._type in ("custom_tool_call", "tool_search_call")
        return b"" if is_held else self._progress("delta", delta=text)

    def _progress(self, step: str, **fields: object) -> bytes:
        if self._type == "message":
            fields["logprobs"] = ()
        return self._envelope.event(f"{_STREAMS[self._type][0]}.{step}", **self._item_fields, **fields)

    def _on_end(self, part: ReplyPart, ends_reply: bool) -> bytes:
        index = self._index
        item = self._item(index, part, self._status(part, ends_reply))
        self._output.append(item)
        if part.kind != "call":
            (content,) = item["content"]
            data = self._progress("done", text=content["text"])
            data += self._envelope.event("response.content_part.done", **self._item_fields, part=content)
        elif part.closed and self._type == "tool_search_call":
            data = b""
        elif part.closed:
            field = _STREAMS[self._type][1]
            data = self._progress("delta", delta=item[field]) if self._type == "custom_tool_call" else b""
            data += self._progress("done", name=item["name"], **{field: item[field]})
        else:
            return b""  # Codex would run a call that is `done`, whatever its status
        return data + self._envelope.event("response.output_item.done", output_index=index, item=item)

    def _item(self, index: int, part: ReplyPart, status: str) -> JsonObject:
        return output_item(part, f"{self._generation.id[:20]}_{index}", status, self._tools.get(part.name))

    def _status(self, part: ReplyPart, is_last: bool) -> str:
        is_whole = part.closed if part.kind == "call" else not is_last or self._choice.finish == "stop"
        return "completed" if is_whole else "incomplete"

    def _finished(self, output: list[JsonObject]) -> JsonObject:
        finish = self._choice.finish
        return self._envelope.response(
            "completed" if finish == "stop" else "incomplete",
            output=output,
            incomplete_details={"reason": "max_output_tokens"} if finish == "length" else None,
            usage=usage_body(self._generation.usage()),
        )
