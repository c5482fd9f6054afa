"""Writing a Responses reply."""

from gateway.api.responses.envelope import ResponseEnvelope, ResponseObject, usage_body
from gateway.api.responses.items import content_part, output_item
from gateway.api.responses.reasoning import ReasoningForms, summary_part
from gateway.conversation.turns import Tool
from gateway.errors import RequestError
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation
from gateway.generation.reply_parts import PartSplitter, ReplyPart, parts
from gateway.json_types import JsonObject
from gateway.reply.events import Event

# For each type of item, the stem of its `delta` and `done` events, and the field that `done` fills.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponsesWriter(PartSplitter):
    """Writes a generation as an OpenAI response, whole or as a stream of output item events."""

    def __init__(
        self,
        generation: Generation,
        envelope: ResponseEnvelope,
        tools: dict[str, Tool],
        forms: ReasoningForms,
    ) -> None:
        """`tools` maps the names that the model writes to the declared tools."""
        super().__init__()
        self._generation, self._tools, self._forms = generation, tools, forms
        self._choice = generation.choices[0]
        self._envelope = envelope
        self._output: list[JsonObject] = []  # the items that have ended
        self._type = ""  # of the open item
        self._item_fields: JsonObject = {}  # the fields by which an event names the open item
        self._has_summary = False  # whether the open item does

    def open(self) -> bytes:
        return self._envelope.created() + self.keep_alive()

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        return self.split(events)

    def keep_alive(self) -> bytes:
        """An event, because SSE comments do not reset Codex's idle timer."""
        return self._envelope.in_progress()

    def close(self) -> bytes:
        data = self._close_part(ends_reply=True)
        response = self._finished(self._output)
        return data + self._envelope.event(f"response.{response.status}", response=response)

    def fail(self, error: RequestError) -> bytes:
        """Codex repeats the request after this code."""
        failure = {"code": "server_error", "message": str(error)}
        response = self._envelope.end("failed", output=self._output, error=failure)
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
        self._has_summary = self._forms.summary and part.kind == "thought"
        if self._has_summary:
            data += self._summary("part.added", part=summary_part(""))
        return data

    def _on_text(self, part: ReplyPart, text: str) -> bytes:
        part.pieces.append(text)
        # A custom tool's text lies inside JSON, and is sent once that is whole. A search has no deltas.
        is_held = self._type in ("custom_tool_call", "tool_search_call")
        data = b"" if is_held else self._progress("delta", delta=text)
        return data + self._summary("text.delta", delta=text) if self._has_summary else data

    def _progress(self, step: str, **fields: object) -> bytes:
        if self._type == "message":
            fields["logprobs"] = ()
        return self._envelope.event(f"{_STREAMS[self._type][0]}.{step}", **self._item_fields, **fields)

    def _summary(self, step: str, **fields: object) -> bytes:
        place = {"item_id": self._item_fields["item_id"], "output_index": self._index, "summary_index": 0}
        return self._envelope.event(f"response.reasoning_summary_{step}", **place, **fields)

    def _on_end(self, part: ReplyPart, ends_reply: bool) -> bytes:
        index = self._index
        item = self._item(index, part, self._status(part, ends_reply))
        self._output.append(item)
        if part.kind != "call":
            (content,) = item["content"]
            data = self._progress("done", text=content["text"])
            data += self._envelope.event("response.content_part.done", **self._item_fields, part=content)
            if self._has_summary:
                data += self._summary("text.done", text=content["text"])
                data += self._summary("part.done", part=item["summary"][0])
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
        key = f"{self._envelope.name}_{index}"
        return output_item(part, key, status, self._tools.get(part.name), self._forms)

    def _status(self, part: ReplyPart, is_last: bool) -> str:
        is_whole = part.closed if part.kind == "call" else not is_last or self._choice.finish == "stop"
        return "completed" if is_whole else "incomplete"

    def _finished(self, output: list[JsonObject]) -> ResponseObject:
        finish = self._choice.finish
        return self._envelope.end(
            "completed" if finish == "stop" else "incomplete",
            output=output,
            incomplete_details={"reason": "max_output_tokens"} if finish == "length" else None,
            usage=usage_body(self._generation.usage()),
        )
