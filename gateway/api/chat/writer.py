"""Writing a Chat Completions reply."""

from typing import Any

from msgspec import Raw

from gateway.api.chunks import ChunkWriter, StreamOptions
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation
from gateway.generation.reply_parts import parts
from gateway.http.exchange import to_json
from gateway.reply.events import CallArguments, CallStart, Event, Text, Thought
from gateway.reply.vocabulary import Vocabulary
from scheduler_bridge.protocol import Logprobs

_TEXT, _THOUGHT, _ARGUMENTS = (
    b'{"index":%%d,"delta":{%b},"finish_reason":null}' % delta
    for delta in (
        b'"content":%b',
        b'"reasoning_content":%b',
        b'"tool_calls":[{"index":%d,"function":{"arguments":%b}}]',
    )
)


class ChatWriter(ChunkWriter):
    """Writes a generation as a chat completion, whole or as a stream of chunks."""

    def __init__(
        self, generation: Generation, vocabulary: Vocabulary, model: str, options: StreamOptions | None
    ) -> None:
        super().__init__(generation, prefix="chatcmpl", model=model, options=options)
        self._vocabulary = vocabulary
        self._unopened = set(generation.choices)
        self._calls = [0] * len(generation.choices)
        self._logprobs_sent = [0] * len(generation.choices)

    def open(self) -> bytes:
        self._begin_stream("chat.completion.chunk")
        return b""

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        if len(events) == 1 and not (self._unopened or choice.finish or choice.logprobs):
            # Nearly every token takes this way, which builds no dictionary.
            event, index = events[0], choice.index
            if type(event) is Text:
                return self._chunk(_TEXT % (index, to_json(event.text)))
            if type(event) is Thought:
                return self._chunk(_THOUGHT % (index, to_json(event.text)))
            if type(event) is CallArguments:
                return self._chunk(_ARGUMENTS % (index, self._calls[index] - 1, to_json(event.text)))
        data = b""
        # The role waits for the first token: clients time that by the first chunk.
        if self._unopened and choice in self._unopened:
            self._unopened.remove(choice)
            data = self._delta(choice, {"role": "assistant"})
        deltas: list[dict[str, Any]] = []
        for event in events:
            if type(event) is Text:
                deltas.append({"content": event.text})
            elif type(event) is Thought:
                deltas.append({"reasoning_content": event.text})
            elif type(event) is CallArguments:
                call = {"index": self._calls[choice.index] - 1, "function": {"arguments": event.text}}
                deltas.append({"tool_calls": [call]})
            elif type(event) is CallStart:
                number = self._calls[choice.index]
                self._calls[choice.index] += 1
                deltas.append(
                    {"tool_calls": [{"index": number, **self._call(choice, number, event.name, "")}]}
                )
        logprobs = self._logprobs(choice) if choice.logprobs else None
        if logprobs and logprobs["content"]:
            data += self._delta(choice, deltas.pop(0) if deltas else {}, logprobs=logprobs)
        for delta in deltas:
            data += self._delta(choice, delta)
        if choice.finish:
            # Stream helpers would rebuild a reply with neither text nor calls as one whose content is null.
            last = {} if self._calls[choice.index] else {"content": ""}
            data += self._delta(choice, last, finish_reason=_finish_reason(choice))
        return data

    def whole(self) -> object:
        return self._answer(
            "chat.completion", [self._whole_choice(choice) for choice in self._generation.choices]
        )

    def _whole_choice(self, choice: Choice) -> dict[str, Any]:
        found = parts(choice.events)
        text, thought = (
            "".join([part.text for part in found if part.kind == kind]) for kind in ("text", "thought")
        )
        calls = [part for part in found if part.kind == "call"]
        message: dict[str, Any] = {
            "role": "assistant",
            "content": text or (None if calls else ""),
            "reasoning_content": thought or None,
        }
        if calls:
            message["tool_calls"] = [
                self._call(choice, number, call.name, call.text) for number, call in enumerate(calls)
            ]
        return {
            "index": choice.index,
            "message": message,
            "logprobs": None if choice.request.sampling.top_logprobs is None else self._logprobs(choice),
            "finish_reason": _finish_reason(choice),
        }

    def _delta(self, choice: Choice, delta: dict[str, Any], **more: object) -> bytes:
        return self._chunk(to_json({"index": choice.index, "delta": delta, "finish_reason": None, **more}))

    def _call(self, choice: Choice, number: int, name: str, arguments: str) -> dict[str, Any]:
        # Unique across a conversation: an agent drops a call whose id it has seen before.
        call_id = f"call_{self._generation.id[:20]}_{choice.index}_{number}"
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _logprobs(self, choice: Choice) -> dict[str, Any]:
        """For the tokens read since the last call."""
        new = slice(self._logprobs_sent[choice.index], choice.text_ids)
        self._logprobs_sent[choice.index] = choice.text_ids
        scores = choice.take_logprobs(new.start, new.stop)
        content = [self._position(*each) for each in zip(choice.ids[new], scores, strict=False)]
        return {"content": content, "refusal": None}

    def _position(self, token: int, scores: Logprobs) -> Raw:
        """Encoded at once: as Python objects, a long reply's logprobs take ten times the memory."""
        top = [self._token(*other) for other in scores.top]
        return Raw(to_json({**self._token(token, scores.chosen), "top_logprobs": top}))

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._vocabulary.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _finish_reason(choice: Choice) -> str | None:
    return "tool_calls" if choice.called_tools else choice.finish
