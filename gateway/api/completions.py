"""`POST /v1/completions`: raw prompts, as text or ids."""

from typing import Any, ClassVar

from gateway.admission.sampling import TopLogprobs
from gateway.admission.token_ids import decoder_with_arrays
from gateway.api.chat.request import ResponseFormat
from gateway.api.chunks import ChunkWriter, StreamOptions
from gateway.api.raw_constraints import schema_constraint
from gateway.api.submitting import submit
from gateway.api.token_lists import prompts_to_ids, read_request, rows_of
from gateway.conversation.fields import RequestFields
from gateway.errors import InvalidRequest, UnsupportedField
from gateway.generation.choice import Choice, plain_text
from gateway.generation.generation import Generation, GenerationRequest
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response, to_json
from gateway.model import Model
from gateway.reply.events import Event
from gateway.reply.vocabulary import Vocabulary
from gateway.services import Services
from gateway.threads import by_size
from scheduler_bridge.protocol import Constraint

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(RequestFields, kw_only=True):
    """The body of `POST /v1/completions`."""

    refused: ClassVar[dict[str, str]] = {
        **RequestFields.refused,
        "suffix": "write the model's fill-in-the-middle tokens in the prompt",
    }

    prompt: str | list[int | str | list[int]]
    stream_options: StreamOptions | None = None
    logprobs: TopLogprobs | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    skip_special_tokens: bool = True
    best_of: int | None = None
    suffix: Any = None

    def check_supported(self) -> None:
        super().check_supported()
        if self.thinking_budget not in (None, -1):
            raise UnsupportedField("thinking_budget", "use /v1/chat/completions or /generate")
        if self.best_of not in (None, 1, self.n):
            raise UnsupportedField("best_of", "use n")
        if self.echo and self.logprobs is not None:
            raise InvalidRequest("echo: not supported with logprobs, which cover the reply only")

    def constraint(self) -> Constraint | None:
        wanted = self.response_format.read() if self.response_format else None
        return schema_constraint(wanted.schema or {"type": "object"}, "response_format") if wanted else None


_decode = decoder_with_arrays(CompletionRequest, "prompt")


async def complete(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode, exchange)
    request.check_supported()
    request.top_logprobs = request.logprobs
    request.max_tokens = request.max_tokens or max(
        model.settings.max_output_tokens or DEFAULT_MAX_TOKENS, request.min_tokens or 0
    )
    constraint = await by_size(len(exchange.body), request.constraint) if request.response_format else None
    rows = rows_of(request.prompt, "prompt")
    requests = [
        GenerationRequest(
            ids=ids,
            fields=request,
            field=field,
            constraint=constraint,
            skip_special_tokens=request.skip_special_tokens,
            label=request.rid,
            priority=request.priority,
            cache_salt=request.cache_salt,
        )
        for (field, _), ids in zip(rows, await prompts_to_ids(services, model, exchange, rows), strict=True)
    ]
    generation = model.new_generation(exchange.key, requests)

    def echoes() -> list[str]:
        texts = (
            prompt
            if isinstance(prompt, str)
            else model.vocabulary.decode(prompt_request.ids.tolist(), request.skip_special_tokens)
            for (_, prompt), prompt_request in zip(rows, requests, strict=True)
        )
        return [text for text in texts for _ in range(request.n or 1)]

    if request.echo and len(exchange.body) * (request.n or 1) > services.settings.max_body_bytes:
        raise InvalidRequest(f"echo: n copies of the prompt exceed {services.settings.max_body_bytes} bytes")
    prefixes = await by_size(len(exchange.body), echoes) if request.echo else [""] * len(generation.choices)
    writer = CompletionWriter(generation, model.vocabulary, model.name, request.stream_options, prefixes)
    await submit(services, exchange, generation)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))


class CompletionWriter(ChunkWriter):
    """Writes a generation as an OpenAI text completion, whole or as a stream of chunks."""

    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        model: str,
        options: StreamOptions | None,
        echoes: list[str],
    ) -> None:
        super().__init__(generation, prefix="cmpl", model=model, options=options)
        self._vocabulary = vocabulary
        self._echoes = echoes
        self._logprobs_sent = [(0, 0)] * len(generation.choices)  # tokens, and their characters

    def open(self) -> bytes:
        self._begin_stream("text_completion")
        return b""

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        written = self._choice(choice, events)
        return self._chunk(to_json(written)) if written["text"] or choice.finish or choice.logprobs else b""

    def whole(self) -> object:
        return self._answer(
            "text_completion", [self._choice(each, each.events) for each in self._generation.choices]
        )

    def _choice(self, choice: Choice, events: list[Event]) -> dict[str, Any]:
        text, self._echoes[choice.index] = self._echoes[choice.index] + plain_text(events), ""
        logprobs = None if choice.request.sampling.top_logprobs is None else self._logprobs(choice)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish}

    def _logprobs(self, choice: Choice) -> dict[str, Any]:
        """For the tokens read since the last call."""
        sent, offset = self._logprobs_sent[choice.index]
        tokens = [self._token(token) for token in choice.ids[sent : choice.text_ids]]
        scores = choice.logprobs[sent : choice.text_ids]
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(token)
        self._logprobs_sent[choice.index] = choice.text_ids, offset
        return {
            "tokens": tokens,
            "token_logprobs": [each.chosen for each in scores],
            "top_logprobs": [{self._token(token): logprob for token, logprob in each.top} for each in scores],
            "text_offset": offsets,
        }

    def _token(self, token: int) -> str:
        return self._vocabulary.token_bytes(token).decode(errors="backslashreplace")
