"""A request in SGLang's terms, and its chunks in ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from scheduler_bridge.engines.embedded.arguments import one_line
from scheduler_bridge.engines.embedded.outputs import finite
from scheduler_bridge.protocol import Logprobs, Output, Submit

FLUSH_WAIT_S = 1.0  # SGLang flushes only when idle, which it becomes a step after its last output


def why_unable(request: Submit, *, speculates: bool) -> str | None:
    if speculates and request.sampling.min_p:
        return "min_p: SGLang has none under speculative decoding"
    # SGLang would forbid the end that a complete grammar demands, and then fail the request.
    if request.constraint and request.sampling.min_tokens:
        return "min_tokens: SGLang cannot combine it with a reply format, a strict tool or a forced call"
    return None


def generate_arguments(request: Submit, stops: frozenset[int], priority_sign: int) -> dict[str, Any]:
    """For `Engine.async_generate` and for `/generate`, beside the prompt."""
    sampling, scored_from = request.sampling, request.sampling.prompt_logprobs_from
    return {
        "rid": request.id,  # SGLang aborts by prefix, which is exact for ids of one length
        "sampling_params": _sampling_params(request, stops),
        "stream": True,
        "return_logprob": sampling.top_logprobs is not None,
        # SGLang gives the id at this position no value, and reuses its cache only up to there.
        "logprob_start_len": None if scored_from is None else scored_from - 1,
        "top_logprobs_num": sampling.top_logprobs,
        "token_ids_logprob": list(sampling.logprob_ids) or None,
        "require_reasoning": request.reasoning is not None,
        "priority": request.priority * priority_sign if priority_sign else None,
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


class ChunkReader:
    """Turns one reply's chunks into outputs. A `cumulative` chunk repeats all that came before it."""

    def __init__(self, request: Submit, *, cumulative: bool = False) -> None:
        self.retractions = 0
        self._request, self._cumulative = request, cumulative
        self._repeated = 0
        self._owes_prompt_logprobs = request.sampling.prompt_logprobs_from is not None

    def read(self, chunk: Mapping[str, Any]) -> Output:
        request, meta = self._request, chunk["meta_info"]
        self.retractions = meta.get("num_retractions", self.retractions)
        finish = meta["finish_reason"] or {}
        if finish.get("type") == "abort":
            # SGLang's own abort: after ours we stop reading. A refusal carries an id that was never sampled.
            reason = one_line(finish.get("message") or "SGLang aborted it")
            return Output(request.id, finish="error", error=reason, invalid=finish.get("status_code") == 400)
        first = self._repeated
        if self._cumulative:
            self._repeated = len(chunk["output_ids"])
        logprobs, prompt_logprobs = [], []
        if request.sampling.top_logprobs is not None:
            rows = (
                meta["output_token_logprobs"],
                meta.get("output_top_logprobs"),
                meta.get("output_token_ids_logprobs"),
            )
            logprobs = _logprobs(*rows, first)
        if self._owes_prompt_logprobs and (chunk["output_ids"] or finish):  # every later chunk repeats them
            self._owes_prompt_logprobs = False
            rows = (
                meta["input_token_logprobs"],
                meta.get("input_top_logprobs"),
                meta.get("input_token_ids_logprobs"),
            )
            prompt_logprobs = _logprobs(*rows, 1)
        return Output(
            request.id,
            ids=chunk["output_ids"][first:],
            finish=finish.get("type"),
            cached_tokens=meta["cached_tokens"],
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )


def _logprobs(
    chosen: Sequence[Any], top: Sequence[Any] | None, named: Sequence[Any] | None, first: int
) -> list[Logprobs]:
    def pairs(rows: Sequence[Any] | None, at: int) -> list[tuple[int, float]]:
        return [(token, finite(logprob)) for logprob, token, _ in (rows[at] or ())] if rows else []

    return [
        Logprobs(finite(chosen[at][0]), pairs(top, at), pairs(named, at)) for at in range(first, len(chosen))
    ]
