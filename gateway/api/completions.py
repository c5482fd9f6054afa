"""`POST /v1/completions`: raw prompts, as text or ids."""

from typing import Any, ClassVar

from gateway.admission.sampling import TopLogprobs
from gateway.admission.token_ids import decoder_with_arrays
from gateway.api.chat.request import ResponseFormat
from gateway.api.chunks import ChunkWriter, StreamOptions
from gateway.api.fill_in_middle import fill_in_middle_ids
from gateway.api.prompt_logprobs import by_id, check_prompt_logprob_count, text_offsets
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
from scheduler_bridge.protocol import Constraint, Logprobs

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(RequestFields, kw_only=True):
    """The body of `POST /v1/completions`."""

    refused: ClassVar[dict[str, str]] = {
        name: advice for name, advice in RequestFields.refused.items() if name != "prompt_logprobs"
    }

    prompt: str | list[int | str | list[int]]
    stream_options: StreamOptions | None = None
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    skip_special_tokens: bool = True
    best_of: int | None = None
    suffix: str | None = None

    def check_supported(self) -> None:
        super().check_supported()
        if self.thinking_budget not in (None, -1):
            raise UnsupportedField("thinking_budget", "use /v1/chat/completions or /generate")
        if self.best_of not in (None, 1, self.n):
            raise UnsupportedField("best_of", "use n")
        if self.suffix and self.echo:
            raise InvalidRequest("suffix: not supported with echo")

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or bool(self.echo and self.logprobs is not None)

    def constraint(self) -> Constraint | None:
        wanted = self.response_format.read() if self.response_format else None
        return schema_constraint(wanted.schema or {"type": "object"}, "response_format") if wanted else None


_decode = decoder_with_arrays(CompletionRequest, "prompt")


async def complete(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode, exchange)
    request.check_supported()
    # The engine lists as many alternatives as either field asks for, and the writer cuts each list to size.
    counts = [count for count in (request.logprobs, request.prompt_logprobs) if count is not None]
    request.top_logprobs = max(counts, default=None)
    if request.max_tokens is None:
        default = model.settings.max_output_tokens or DEFAULT_MAX_TOKENS
        request.max_tokens = max(default, request.min_tokens or 0)
    constraint = await by_size(len(exchange.body), request.constraint) if request.response_format else None
    rows = rows_of(request.prompt, "prompt")
    if request.suffix:
        prompts = [await fill_in_middle_ids(model, exchange.record, request.prompt, request.suffix)]
    else:
        prompts = await prompts_to_ids(services, model, exchange, rows)
    requests = [
        GenerationRequest(
            ids=ids,
            fields=request,
            field=field,
            constraint=constraint,
            skip_special_tokens=request.skip_special_tokens,
            prompt_logprobs_from=1 if request.scores_prompt else None,
            label=request.rid,
            priority=request.priority,
            cache_salt=request.cache_salt,
            streamed=bool(request.stream),
        )
        for (field, _), ids in zip(rows, prompts, strict=True)
    ]
    if request.scores_prompt:
        asked_by = "echo" if request.prompt_logprobs is None else "prompt_logprobs"
        check_prompt_logprob_count(requests, asked_by, stream=bool(request.stream))
    generation = model.new_generation(exchange.key, requests)

    def echoes() -> list[str]:
        """Ids can spell far more text than they take in the body, so it is the text that is measured."""
        copies, limit, size, texts = request.n or 1, services.settings.max_body_bytes, 0, []
        for (_, prompt), prompt_request in zip(rows, requests, strict=True):
            decoded = model.vocabulary.decode_in_pieces(prompt_request.ids, request.skip_special_tokens)
            pieces = []
            for piece in [prompt] if isinstance(prompt, str) else decoded:
                if (size := size + len(piece) * copies) > limit:
                    raise InvalidRequest(f"echo: n copies of the prompt exceed {limit} characters")
                pieces.append(piece)
            texts += ["".join(pieces)] * copies
        return texts

    prefixes = await by_size(len(exchange.body), echoes) if request.echo else [""] * len(generation.choices)
    writer = CompletionWriter(generation, model.vocabulary, model.name, request, prefixes)
    await submit(services, exchange, generation)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))


class CompletionWriter(ChunkWriter):
    """Writes a generation as an OpenAI text completion, whole or as a stream of chunks."""

    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        model: str,
        request: CompletionRequest,
        echoes: list[str],
    ) -> None:
        super().__init__(generation, prefix="cmpl", model=model, options=request.stream_options)
        self._vocabulary = vocabulary
        self._echoes = echoes
        self._top, self._prompt_top, self._is_echo = request.logprobs, request.prompt_logprobs, request.echo
        self._has_begun = [False] * len(generation.choices)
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
        logprobs = None if self._top is None else self._logprobs(choice)
        text = plain_text(events)
        written = {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish}
        if not self._has_begun[choice.index]:
            self._has_begun[choice.index] = True
            written["text"] = self._echoes[choice.index] + text
            if self._prompt_top is not None:
                scored = zip(choice.prompt_ids[1:].tolist(), choice.prompt_logprobs, strict=False)
                positions = [by_id(*each, self._prompt_top, self._vocabulary) for each in scored]
                written["prompt_logprobs"] = [None, *positions]
        return written

    def _logprobs(self, choice: Choice) -> dict[str, Any]:
        """For the tokens read since the last call, and at first for an echoed prompt."""
        sent, offset = self._logprobs_sent[choice.index]
        tokens: list[str] = []
        scores: list[Logprobs | None] = []
        offsets: list[int] = []
        if self._is_echo and not self._has_begun[choice.index]:
            # A request that was aborted early has no scores.
            scores = [None, *choice.prompt_logprobs]
            ids, echo = choice.prompt_ids[: len(scores)].tolist(), self._echoes[choice.index]
            tokens = [self._token(token) for token in ids]
            offsets, offset = text_offsets(echo, ids, self._vocabulary), len(echo)
        # Evaluation harnesses ask for one new token and cut off the last entry. So after an echo, the id that
        # ended the reply has an entry too, although it is not text.
        end = len(choice.ids) if self._is_echo and choice.finish else choice.text_ids
        scores += choice.take_logprobs(sent, end)
        for token in choice.ids[sent:end]:
            tokens.append(self._token(token))
            offsets.append(offset)
            offset += len(tokens[-1])
        self._logprobs_sent[choice.index] = end, offset
        return {
            "tokens": tokens,
            "token_logprobs": [each and each.chosen for each in scores],
            "top_logprobs": [
                each and {self._token(token): logprob for token, logprob in each.top[: self._top]}
                for each in scores
            ],
            "text_offset": offsets,
        }

    def _token(self, token: int) -> str:
        return self._vocabulary.token_bytes(token).decode(errors="backslashreplace")
