"""`POST /generate`: reading the request."""

from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from gateway.admission.sampling import CacheSalt, Count, Label, Priority, SamplingFields, Seed, TopLogprobs
from gateway.api.native.writer import GenerateWriter
from gateway.api.raw_constraints import schema_constraint, tag_constraint
from gateway.api.token_lists import Prompts, is_batch, prompts_to_ids, read_request, rows_of
from gateway.errors import InvalidRequest
from gateway.generation.generation import Ask, Generation
from gateway.generation.reply import Reply
from gateway.http.exchange import Exchange, Response
from gateway.services import Services
from scheduler_bridge.client.fleet import new_wire_id
from scheduler_bridge.protocol import Constraint

T = TypeVar("T")

DEFAULT_MAX_NEW_TOKENS = 128  # SGLang's
MAX_LOGPROB_IDS = 256
_UNSUPPORTED = (
    "input_embeds",
    "image_data",
    "video_data",
    "audio_data",
    "lora_path",
    "custom_logit_processor",
    "return_hidden_states",
    "session_params",
)


class SamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET  # null is the room left
    min_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    sampling_seed: Seed | None = None
    skip_special_tokens: bool | None = None
    json_schema: dict[str, object] | str | None = None
    structural_tag: dict[str, object] | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    stop_regex: Any = None
    custom_params: Any = None

    def fields(self, default_max_tokens: int, top_logprobs: int | None) -> SamplingFields:
        for name in ("stop_regex", "custom_params"):
            if getattr(self, name):
                raise InvalidRequest(f"sampling_params.{name}: not supported")
        unset = isinstance(self.max_new_tokens, msgspec.UnsetType)
        min_tokens = self.min_new_tokens or self.min_tokens
        default = self.max_tokens or max(default_max_tokens, min_tokens or 0)
        return msgspec.structs.replace(
            self,
            max_tokens=default if unset else self.max_new_tokens,
            min_tokens=min_tokens,
            seed=self.seed if self.sampling_seed is None else self.sampling_seed,
            top_logprobs=top_logprobs,
        )

    def constraint(self) -> Constraint | None:
        stated = [name for name in ("json_schema", "structural_tag", "regex", "ebnf") if getattr(self, name)]
        if len(stated) > 1:
            raise InvalidRequest(f"sampling_params: give only one of {' and '.join(stated)}")
        if self.json_schema:
            return schema_constraint(self.json_schema, "sampling_params.json_schema")
        if self.structural_tag:
            return tag_constraint(self.structural_tag, "sampling_params.structural_tag")
        if not stated:
            return None
        if "\0" in (self.regex or self.ebnf or ""):
            raise InvalidRequest(f"sampling_params.{stated[0]}: holds a NUL character")
        grammar = (
            {"type": "regex", "pattern": self.regex}
            if self.regex
            else {"type": "grammar", "grammar": self.ebnf}
        )
        return tag_constraint({"type": "structural_tag", "format": grammar}, stated[0])


class GenerateRequest(Struct, kw_only=True):
    """Most fields take one value for all prompts, or a list with one for each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: Label | list[Label] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: int | list[int | None] | None = None
    top_logprobs_num: TopLogprobs | list[TopLogprobs] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool | None = None
    priority: Priority | None = None
    cache_salt: CacheSalt | list[CacheSalt] | None = None

    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    lora_path: Any = None
    custom_logit_processor: Any = None
    return_hidden_states: Any = None
    session_params: Any = None

    def prompts(self) -> tuple[Prompts, str]:
        for name in _UNSUPPORTED:
            if (value := getattr(self, name)) and (not isinstance(value, list) or any(value)):
                raise InvalidRequest(f"{name}: not supported")
        if (self.text is None) == (self.input_ids is None):
            raise InvalidRequest("give either `text` or `input_ids`")
        return (
            (cast(Prompts, self.input_ids), "input_ids")
            if self.text is None
            else (cast(Prompts, self.text), "text")
        )

    def logprob_ids(self, count: int, batch: bool) -> list[list[int]]:
        asked = self.token_ids_logprob or []
        flat = all(isinstance(each, int) for each in asked)
        if not flat and (not batch or any(isinstance(each, int) for each in asked)):
            raise InvalidRequest(
                "token_ids_logprob: must be a flat list of ids, or one for each prompt of a batch"
            )
        rows = cast(
            "list[list[int] | None]", [asked] * count if flat else _each(asked, count, "token_ids_logprob")
        )
        if any(len(row or ()) > MAX_LOGPROB_IDS for row in rows):
            raise InvalidRequest(f"token_ids_logprob: at most {MAX_LOGPROB_IDS} ids")
        return [row or [] for row in rows]


def _each(value: T | list[T], count: int, field: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{field}: {len(value)} values for {count} prompts")
    return value


_decode = msgspec.json.Decoder(GenerateRequest).decode


async def generate(services: Services, exchange: Exchange) -> Response:
    request = await read_request(_decode, exchange)
    prompts, field = request.prompts()
    rows, batch = rows_of(prompts, field), is_batch(prompts)
    names = (
        "sampling_params",
        "rid",
        "return_logprob",
        "logprob_start_len",
        "top_logprobs_num",
        "cache_salt",
    )
    columns = [_each(getattr(request, name), len(rows), name) for name in names]
    if isinstance(request.rid, list) and len(set(request.rid)) < len(request.rid):
        raise InvalidRequest("rid: the same rid is given twice")

    asks = []
    for (where, _), ids, logprob_ids, params, rid, scored, scored_from, top, salt in zip(
        rows,
        await prompts_to_ids(services, exchange, rows),
        request.logprob_ids(len(rows), batch),
        *columns,
        strict=True,
    ):
        params = params or SamplingParams()
        if scored and scored_from is not None and not (scored_from == -1 or scored_from >= len(ids)):
            raise InvalidRequest("logprob_start_len: must be -1; logprobs cover the reply only")
        default_max_tokens = services.settings.max_output_tokens or DEFAULT_MAX_NEW_TOKENS
        ask = Ask(
            ids=ids,
            fields=params.fields(default_max_tokens, (top or 0) if scored else None),
            field=where,
            constraint=params.constraint(),
            skip_special_tokens=params.skip_special_tokens is not False,
            logprob_ids=logprob_ids,
            label=rid or new_wire_id(),  # the reply shows it, so that any request can be aborted
            priority=request.priority,
            cache_salt=salt,
        )
        asks.append(ask)
    generation = Generation(services, exchange, asks)
    vocabulary = services.vocabulary if request.return_text_in_logprobs else None
    writer = GenerateWriter(generation, vocabulary, as_list=batch or len(generation.choices) > 1)
    return Reply(generation, writer, services.settings, stream=bool(request.stream))
