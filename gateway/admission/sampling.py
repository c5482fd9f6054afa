"""Sampling as a client asks for it."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingFields(Struct, kw_only=True):
    """The fields as Chat Completions spells them. Other APIs fill one from their own; None is unstated."""

    max_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=128)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # once filled: None is no logprobs
    thinking_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # -1 is none
