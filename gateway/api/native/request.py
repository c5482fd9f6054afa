"""Reading a `/generate` request."""

from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from gateway.admission.sampling import (
    Budget,
    CacheSalt,
    Count,
    Label,
    Priority,
    SamplingFields,
    Seed,
    TopLogprobs,
)
from gateway.api.prompt_logprobs import check_prompt_logprob_count
from gateway.api.raw_constraints import schema_constraint, tag_constraint
from gateway.api.token_lists import Prompts
from gateway.errors import InvalidRequest, UnsupportedField
from gateway.generation.generation import GenerationRequest
from scheduler_bridge.client.fleet import new_wire_id
from scheduler_bridge.protocol import Constraint, Ids

T = TypeVar("T")

StartLength = Annotated[int, Meta(ge=-1)]  # -1: no logprobs of the prompt

MAX_LOGPROB_IDS = 256
_PER_PROMPT = (
    "sampling_params",
    "rid",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "cache_salt",
    "extra_key",
)


class SamplingParams(SamplingFields, kw_only=True):
    """SGLang's `sampling_params`, and how they map to the gateway's sampling fields and grammar."""

    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET  # null fills the context
    min_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    sampling_seed: Seed | None = None
    skip_special_tokens: bool | None = None
    json_schema: dict[str, object] | str | None = None
    structural_tag: dict[str, object] | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    stop_regex: Any = None
    custom_params: Any = None
    beam_width: int | None = None

    def fields(self, default_max_tokens: int, top_logprobs: int | None, budget: int | None) -> SamplingFields:
        for name in ("stop_regex", "custom_params"):
            if getattr(self, name):
                raise UnsupportedField(f"sampling_params.{name}")
        if self.beam_width not in (None, 1):
            raise UnsupportedField("sampling_params.beam_width", "use n")
        unset = isinstance(self.max_new_tokens, msgspec.UnsetType)
        min_tokens = self.min_new_tokens or self.min_tokens
        default = max(default_max_tokens, min_tokens or 0) if self.max_tokens is None else self.max_tokens
        return msgspec.structs.replace(
            self,
            max_tokens=default if unset else self.max_new_tokens,
            min_tokens=min_tokens,
            seed=self.seed if self.sampling_seed is None else self.sampling_seed,
            top_logprobs=top_logprobs,
            thinking_budget=self.thinking_budget if budget is None else budget,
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


class RefusedFields(Struct, kw_only=True):
    """SGLang's fields that would change the reply, or add to it what the bridge does not carry."""

    input_embeds: Any = None
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    lora_path: Any = None
    lora_id: Any = None
    custom_logit_processor: Any = None
    session_params: Any = None
    token_ids_logprob_rows: Any = None
    return_hidden_states: Any = None
    return_routed_experts: Any = None
    return_indexer_topk: Any = None
    return_sampling_mask: Any = None
    return_entropy: Any = None
    return_prompt_token_ids: Any = None
    return_flat_raw_top_logprobs: Any = None
    return_flat_raw_output_top_logprobs: Any = None


class GenerateRequest(RefusedFields, kw_only=True):
    """Most fields take one value for all prompts, or a list with one for each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: Label | list[Label] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: StartLength | list[StartLength | None] | None = None
    top_logprobs_num: TopLogprobs | list[TopLogprobs] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool | None = None
    priority: Priority | None = None
    cache_salt: CacheSalt | list[CacheSalt] | None = None
    extra_key: CacheSalt | list[CacheSalt] | None = None  # keeps prefixes apart, as the salt does
    require_reasoning: bool | None = None  # the prompt ends inside the reasoning
    max_thinking_tokens: Budget | None = None

    def prompts(self) -> tuple[Prompts, str]:
        for name in RefusedFields.__struct_fields__:
            if (value := getattr(self, name)) and (not isinstance(value, list) or any(value)):
                raise UnsupportedField(name)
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

    def generation_requests(
        self, prompts: list[tuple[str, Ids]], batch: bool, default_max_tokens: int
    ) -> list[GenerationRequest]:
        count = len(prompts)
        columns = [_each(getattr(self, name), count, name) for name in _PER_PROMPT]
        if isinstance(self.rid, list) and len(set(self.rid)) < count:
            raise InvalidRequest("rid: the same rid is given twice")
        given = self.sampling_params or SamplingParams()
        # A schema that all prompts share is read once.
        constraints = [each.constraint() for each in given] if isinstance(given, list) else given.constraint()

        requests = []
        for (where, ids), logprob_ids, constraint, params, rid, scored, scored_from, top, salt, key in zip(
            prompts,
            self.logprob_ids(count, batch),
            _each(constraints, count, "sampling_params"),
            *columns,
            strict=True,
        ):
            params = params or SamplingParams()
            # SGLang lists the token at `logprob_start_len` without a logprob, and scores those after it.
            scores_prompt = scored and scored_from is not None and 0 <= scored_from < len(ids)
            fields = params.fields(
                default_max_tokens, (top or 0) if scored else None, self.max_thinking_tokens
            )
            if fields.thinking_budget not in (None, -1) and not self.require_reasoning:
                raise InvalidRequest("require_reasoning: must be true for a thinking budget")
            prompt_request = GenerationRequest(
                ids=ids,
                fields=fields,
                field=where,
                constraint=constraint,
                in_reasoning=bool(self.require_reasoning),
                skip_special_tokens=params.skip_special_tokens is not False,
                logprob_ids=logprob_ids,
                prompt_logprobs_from=scored_from + 1 if scores_prompt else None,
                label=rid or new_wire_id(),  # the reply shows it, so that any request can be aborted
                priority=self.priority,
                cache_salt=repr((salt, key)) if key else salt,
                streamed=bool(self.stream),
            )
            requests.append(prompt_request)
        check_prompt_logprob_count(requests, "logprob_start_len", stream=bool(self.stream))
        return requests


def _each(value: T | list[T], count: int, field: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{field}: {len(value)} values for {count} prompts")
    return value
