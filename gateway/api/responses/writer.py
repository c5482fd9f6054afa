"""Writing a Responses reply."""

import time

from gateway.api.responses.items import Json, content_part, output_item
from gateway.conversation.turns import Tool
from gateway.errors import RequestError
from gateway.generation.choice import Choice, ReplyPart, parts
from gateway.generation.generation import Generation, Usage
from gateway.http.exchange import to_json
from gateway.reply.events import CallArguments, CallEnd, CallStart, Event, Thought

# For each type of item, the stem of its `delta` and `done` events, and the field that `done` fills.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class Envelope:
    """One response's identity, and the numbering of its events."""

    def __init__(self, id: str, model: str, echo: Json) -> None:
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

    def response(self, status: str, **fields: object) -> Json:
        empty = {"output": (), "error": None, "incomplete_details": None, "usage": None}
        return {**self._identity, "status": status, **empty, **fields}


def usage_body(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponsesWriter:
    def __init__(self, generation: Generation, model: str, tools: dict[str, Tool], echo: Json) -> None:
        """`tools` is by the names that the model writes."""
        self._generation, self._tools = generation, tools
        self._choice = generation.choices[0]
        self._envelope = Envelope(generation.id, model, echo)
        self._output: list[Json] = []  # the items that have ended
        self._part: ReplyPart | None = None  # the open item's
        self._type = ""
        self._place: Json = {}  # the fields by which an event names the open item

    def open(self) -> bytes:
        response = self._envelope.response("in_progress")
        return self._envelope.event("response.created", response=response) + self.keep_alive()

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, CallStart):
                frames.append(self._start(ReplyPart("call", event.name)))
            elif isinstance(event, CallEnd):
                assert self._part
                self._part.closed = True
                frames.append(self._end())
            else:
                if not isinstance(event, CallArguments):
                    is_thought = isinstance(event, Thought)
                    if self._part is None or self._type != ("reasoning" if is_thought else "message"):
                        frames.append(self._start(ReplyPart("thought" if is_thought else "text")))
                assert self._part
                self._part.pieces.append(event.text)
                # A custom tool's text lies inside JSON, and is sent once that is whole.
                if self._type != "custom_tool_call":
                    frames.append(self._progress("delta", delta=event.text))
        return b"".join(frames)

    def keep_alive(self) -> bytes:
        """Codex's idle timer counts events, and no comments. The tools are too long to repeat each time."""
        response = self._envelope.response("in_progress", tools=())
        return self._envelope.event("response.in_progress", response=response)

    def close(self) -> bytes:
        data = self._end(is_last=True)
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

    def _start(self, part: ReplyPart) -> bytes:
        data = self._end()
        index = len(self._output)
        item = self._item(index, part, "in_progress")
        self._part, self._type = part, item["type"]
        self._place = {"item_id": item["id"], "output_index": index}
        data += self._envelope.event("response.output_item.added", output_index=index, item=item)
        if part.kind != "call":
            self._place["content_index"] = 0
            data += self._envelope.event(
                "response.content_part.added", **self._place, part=content_part(part)
            )
        return data

    def _progress(self, step: str, **fields: object) -> bytes:
        if self._type == "message":
            fields["logprobs"] = ()
        return self._envelope.event(f"{_STREAMS[self._type][0]}.{step}", **self._place, **fields)

    def _end(self, *, is_last: bool = False) -> bytes:
        part, self._part = self._part, None
        if part is None:
            return b""
        index = len(self._output)
        item = self._item(index, part, self._status(part, is_last))
        self._output.append(item)
        if part.kind != "call":
            (content,) = item["content"]
            data = self._progress("done", text=content["text"])
            data += self._envelope.event("response.content_part.done", **self._place, part=content)
        elif part.closed:
            field = _STREAMS[self._type][1]
            data = self._progress("delta", delta=item[field]) if self._type == "custom_tool_call" else b""
            data += self._progress("done", name=item["name"], **{field: item[field]})
        else:
            return b""  # Codex would run a call that is `done`, whatever its status
        return data + self._envelope.event("response.output_item.done", output_index=index, item=item)

    def _item(self, index: int, part: ReplyPart, status: str) -> Json:
        return output_item(part, f"{self._generation.id[:20]}_{index}", status, self._tools.get(part.name))

    def _status(self, part: ReplyPart, is_last: bool) -> str:
        is_whole = part.closed if part.kind == "call" else not is_last or self._choice.finish == "stop"
        return "completed" if is_whole else "incomplete"

    def _finished(self, output: list[Json]) -> Json:
        finish = self._choice.finish
        return self._envelope.response(
            "completed" if finish == "stop" else "incomplete",
            output=output,
            incomplete_details={"reason": "max_output_tokens"} if finish == "length" else None,
            usage=usage_body(self._generation.usage()),
        )
