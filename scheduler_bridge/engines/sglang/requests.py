"""A request in SGLang's terms, and its chunks in ours."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scheduler_bridge.engines.embedded.arguments import one_line
from scheduler_bridge.engines.embedded.outputs import finite
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.protocol import Logprobs, Output, Submit


def why_unable(request: Submit) -> str | None:
    # SGLang would forbid the end that a complete grammar demands, and then fail the request.
    if request.constraint and request.sampling.min_tokens:
        return "min_tokens: SGLang cannot combine it with a reply format, a strict tool or a forced call"
    return None


def generate_arguments(start: Start, stops: frozenset[int]) -> dict[str, Any]:
    """For `Engine.async_generate`."""
    request, sampling = start.request, start.request.sampling
    return {
        "rid": request.id,  # SGLang aborts by prefix, which is exact for ids of one length
        # SGLang turns a list into this array anyway, one Python int at a time.
        "input_ids": array("q", start.ids.astype(np.int64).tobytes()),
        "sampling_params": _sampling_params(request, stops),
        "stream": True,
        "return_logprob": sampling.top_logprobs is not None,
        "top_logprobs_num": sampling.top_logprobs,
        "token_ids_logprob": list(sampling.logprob_ids) or None,
        "require_reasoning": request.reasoning is not None,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "routed_dp_rank": request.rank,
    }


def _sampling_params(request: Submit, stops: frozenset[int]) -> dict[str, Any]:
    sampling = request.sampling
    params: dict[str, Any] = {
        "max_new_tokens": sampling.max_tokens,
        "min_new_tokens": sampling.min_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        # One seed puts the whole batch on the seeded sampler, and greedy decoding has no use for it.
        "sampling_seed": sampling.seed if sampling.temperature else None,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        "stop_token_ids": sorted(stops),
        "ignore_eos": sampling.ignore_eos,
    }
    if request.constraint:
        params[request.constraint.kind] = request.constraint.spec
    if request.reasoning and request.reasoning.budget is not None:
        params["custom_params"] = {"thinking_budget": request.reasoning.budget}
    return params


def to_output(request: Submit, chunk: Mapping[str, Any]) -> Output:
    meta = chunk["meta_info"]
    finish = meta["finish_reason"] or {}
    if finish.get("type") == "abort":
        # SGLang's own abort: after ours we stop reading. A refusal carries an id that was never sampled.
        return Output(
            request.id, finish="error", error=one_line(finish.get("message") or "SGLang aborted it")
        )
    return Output(
        request.id,
        ids=chunk["output_ids"],
        finish=finish.get("type"),
        cached_tokens=meta["cached_tokens"],
        logprobs=_logprobs(meta) if request.sampling.top_logprobs is not None else [],
    )


def _logprobs(meta: Mapping[str, Any]) -> list[Logprobs]:
    def pairs(key: str, at: int) -> list[tuple[int, float]]:
        rows: Sequence[Any] | None = meta.get(key)
        return [(token, finite(logprob)) for logprob, token, _ in (rows[at] or ())] if rows else []

    return [
        Logprobs(finite(logprob), pairs("output_top_logprobs", at), pairs("output_token_ids_logprobs", at))
        for at, (logprob, _, _) in enumerate(meta["output_token_logprobs"])
    ]
