"""Sampling as a client asks for it, and as an engine may safely read it."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gateway.admission.token_ids import check_token_ids
from gateway.errors import InvalidRequest, excerpt
from scheduler_bridge.errors import StartupError
from scheduler_bridge.protocol import Sampling

MAX_STOP_STRINGS, MAX_STOP_CHARS = 32, 1024
MAX_BIASED_IDS = 1024
GREEDY_BELOW = 1e-5
TINY = 1e-6  # engines hold these numbers as float32, and divide by some

Count = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Budget = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 is none
Label = Annotated[str, Meta(min_length=1, max_length=256)]
Priority = Annotated[int, Meta(ge=-100, le=100)]
CacheSalt = Annotated[str, Meta(max_length=256)]
# Each converted `logit_bias`, by the `id()` of the client's. A batch shares one, so it is converted once.
KnownBiases = dict[int, dict[int, float]]


class SamplingFields(Struct, kw_only=True):
    """The fields as Chat Completions spells them. Other APIs fill one from their own; None is unstated."""

    max_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    seed: Seed | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=128)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    top_logprobs: TopLogprobs | None = None  # once filled: None is no logprobs
    thinking_budget: Budget | None = None


def model_defaults(generation_config: dict[str, Any], max_tokens: int | None) -> SamplingFields:
    """What a model's authors recommend, for requests that do not say."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    recommended = {name: generation_config.get(name) for name in names}
    try:
        return msgspec.convert({**recommended, "max_tokens": max_tokens}, SamplingFields)
    except msgspec.ValidationError as error:
        raise StartupError(f"the model's generation_config.json: {error}") from None


def normalize(
    asked: SamplingFields,
    defaults: SamplingFields,
    *,
    room: int,
    vocab_size: int,
    logprob_ids: Sequence[int] = (),
    known_biases: KnownBiases | None = None,
) -> Sampling:
    """`room` is what the prompt leaves of the context. A `max_tokens` beyond it is clamped."""
    min_tokens = asked.min_tokens or 0
    if asked.max_tokens is not None and min_tokens > asked.max_tokens:
        raise InvalidRequest(
            f"min_tokens: {excerpt(min_tokens)} is more than max_tokens, {excerpt(asked.max_tokens)}"
        )
    default_max_tokens = max(defaults.max_tokens or room, min_tokens)
    max_tokens = min(default_max_tokens if asked.max_tokens is None else asked.max_tokens, room)
    temperature = _stated(asked.temperature, defaults.temperature, 1.0)
    top_k = int(_stated(asked.top_k and min(asked.top_k, vocab_size), defaults.top_k, 0))
    for field, ids in (("stop_token_ids", asked.stop_token_ids), ("token_ids_logprob", logprob_ids)):
        if ids:
            check_token_ids(ids, vocab_size, field)
    biases = {} if known_biases is None else known_biases
    if id(asked.logit_bias) not in biases:
        biases[id(asked.logit_bias)] = _logit_bias(asked.logit_bias or {}, vocab_size)
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=min(min_tokens, max_tokens),
        temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
        top_p=max(_stated(asked.top_p, defaults.top_p, 1.0), TINY),
        top_k=top_k if 1 <= top_k < vocab_size else None,
        min_p=_stated(asked.min_p, defaults.min_p, 0.0),
        frequency_penalty=asked.frequency_penalty or 0.0,
        presence_penalty=asked.presence_penalty or 0.0,
        repetition_penalty=max(_stated(asked.repetition_penalty, defaults.repetition_penalty, 1.0), TINY),
        seed=None if asked.seed is None or asked.seed == -1 else asked.seed % 2**63,
        logit_bias=biases[id(asked.logit_bias)],
        stop_ids=tuple(asked.stop_token_ids or ()),
        ignore_eos=bool(asked.ignore_eos),
        top_logprobs=asked.top_logprobs,
        logprob_ids=() if asked.top_logprobs is None else tuple(logprob_ids),
    )


def stop_strings(stop: str | list[str] | None, field: str = "stop") -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop or []
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequest(f"{field}: {len(stops)} strings; at most {MAX_STOP_STRINGS}")
    for index, text in enumerate(stops):
        if len(text) > MAX_STOP_CHARS:
            raise InvalidRequest(f"{field}[{index}]: {len(text)} characters; at most {MAX_STOP_CHARS}")
    return [text for text in stops if text]


def _stated(asked: float | None, default: float | None, neutral: float) -> float:
    return asked if asked is not None else default if default is not None else neutral


def _logit_bias(asked: dict[str, float], vocab_size: int) -> dict[int, float]:
    if len(asked) > MAX_BIASED_IDS:
        raise InvalidRequest(f"logit_bias: {len(asked)} ids; at most {MAX_BIASED_IDS}")
    for key in asked:
        if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < vocab_size):
            raise InvalidRequest(
                f"logit_bias: the key {excerpt(key)} is not an id from 0 to {vocab_size - 1}"
            )
    return {int(key): bias for key, bias in asked.items()}
