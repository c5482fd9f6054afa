"""A request in vLLM's terms, and its outputs in ours."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from scheduler_bridge.engines.embedded.outputs import Refusal, finite
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.protocol import (
    MAX_PROMPT_LOGPROBS,
    Constraint,
    Finish,
    Ids,
    Logprobs,
    Output,
    Sampling,
    Submit,
)

# Past 128 stop ids or 1024 biases, vLLM's GPU runner raises inside its step, which ends the engine.
MAX_STOP_IDS = 112  # leaves room for the ids that vLLM adds; the relay stops at any of the rest
MAX_BIASES = 1024
MAX_LOGPROB_IDS = 128


def why_unable(sampling: Sampling, *, plain_speculation: bool) -> str | None:
    """`plain_speculation`: it speculates, in a version that then takes no `min_p` and no biases."""
    if len(sampling.logit_bias) > MAX_BIASES:
        return f"logit_bias: {len(sampling.logit_bias)} ids; vLLM takes {MAX_BIASES}"
    if len(sampling.logprob_ids) > MAX_LOGPROB_IDS:
        return f"token_ids_logprob: {len(sampling.logprob_ids)} ids; vLLM takes {MAX_LOGPROB_IDS}"
    if sampling.top_logprobs and sampling.logprob_ids:
        return "token_ids_logprob: vLLM reports these or the top logprobs, not both; ask for one"
    if sampling.prompt_logprobs_from is not None and sampling.logprob_ids:
        return "token_ids_logprob: on vLLM these are for the reply only; leave out logprob_start_len"
    if plain_speculation and (sampling.min_p or sampling.logit_bias):
        return f"{'min_p' if sampling.min_p else 'logit_bias'}: vLLM has none under speculative decoding"
    return None


class LogprobKinds:
    """Keeps two kinds of request apart: one that names ids replaces its whole batch's top logprobs."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()

    @contextmanager
    def admit(self, sampling: Sampling) -> Iterator[None]:
        kind = "named" if sampling.logprob_ids else "top" if sampling.top_logprobs else "neither"
        if kind != "neither" and self._running["top" if kind == "named" else "named"]:
            raise ValueError("vLLM cannot serve top logprobs and token_ids_logprob at the same time")
        self._running[kind] += 1
        try:
            yield
        finally:
            self._running[kind] -= 1


def generate_arguments(request: Submit) -> dict[str, Any]:
    """For `AsyncLLM.generate`, beside the prompt and the sampling."""
    return {
        "request_id": request.id,
        "priority": -request.priority,  # vLLM serves lower numbers first
        "data_parallel_rank": request.rank,
        "reasoning_ended": request.reasoning is None,
    }


def sampling_arguments(start: Start, stops: frozenset[int], think_id: int | None) -> dict[str, Any]:
    """For `SamplingParams`, and for `/v1/completions`."""
    sampling, reasoning = start.request.sampling, start.request.reasoning
    budget = reasoning.budget if reasoning else None
    return {
        "max_tokens": sampling.max_tokens or 1,  # the relay drops an id that nobody asked for
        "min_tokens": sampling.min_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": sampling.seed,
        "logit_bias": sampling.logit_bias or None,
        "stop_token_ids": sorted(stops)[:MAX_STOP_IDS],
        "ignore_eos": sampling.ignore_eos,
        "logprobs": None if sampling.logprob_ids else sampling.top_logprobs,
        "prompt_logprobs": _prompt_top_logprobs(start),
        "logprob_token_ids": list(sampling.logprob_ids) or None,
        # Ours counts from the reply's first id, and vLLM's from the prompt's last `<think>`.
        "thinking_token_budget": None if budget is None else budget + _ids_after(start.ids, think_id),
    }


def _prompt_top_logprobs(start: Start) -> int | None:
    """vLLM scores the whole prompt, however little of it is asked for, so the limit is on all of it."""
    sampling = start.request.sampling
    if sampling.prompt_logprobs_from is None:
        return None
    if (count := (len(start.ids) - 1) * (1 + (sampling.top_logprobs or 0))) > MAX_PROMPT_LOGPROBS:
        raise Refusal(f"logprobs: vLLM scores a whole prompt: {count} values; at most {MAX_PROMPT_LOGPROBS}")
    return sampling.top_logprobs


def structured_arguments(constraint: Constraint) -> dict[str, str]:
    """For `StructuredOutputsParams`."""
    return {"json" if constraint.kind == "json_schema" else "structural_tag": constraint.spec}


def _ids_after(ids: Ids, token: int | None) -> int:
    found = np.flatnonzero(ids == token)
    return len(ids) - 1 - int(found[-1]) if found.size else 0


def to_output(
    request: Submit,
    ids: list[int],
    finish: str | None,
    rows: Sequence[Mapping[int, float]],
    cached_tokens: int | None,
) -> Output:
    """New ids, with vLLM's reason to finish, and for each id a row of logprobs if they were asked for."""
    if finish not in (None, "stop", "length"):
        # vLLM's own doing: after our abort we stop reading.
        return Output(request.id, finish="error", error=f"vLLM ended the request with the reason {finish!r}")
    return Output(
        request.id,
        ids=ids,
        finish=cast(Finish | None, finish),
        cached_tokens=cached_tokens,
        logprobs=[_logprobs(request.sampling, *pair) for pair in zip(ids, rows, strict=True)] if rows else [],
    )


def prompt_logprobs(start: Start, row_at: Callable[[int], Mapping[int, float]]) -> list[Logprobs]:
    """Those that were asked for, given vLLM's row for a position in the prompt."""
    sampling = start.request.sampling
    assert sampling.prompt_logprobs_from is not None
    positions = range(sampling.prompt_logprobs_from, len(start.ids))
    return [_logprobs(sampling, int(start.ids[at]), row_at(at)) for at in positions]


def _logprobs(sampling: Sampling, chosen: int, row: Mapping[int, float]) -> Logprobs:
    # The row holds the chosen id first, whether or not it is among the most likely.
    values = {token: finite(logprob) for token, logprob in row.items()}
    top = sorted(values.items(), key=lambda pair: -pair[1])[: sampling.top_logprobs]
    return Logprobs(values[chosen], top, [(token, values[token]) for token in sampling.logprob_ids])
