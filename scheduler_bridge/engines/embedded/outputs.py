"""The parts of the bridge's contract that neither engine keeps by itself."""

import re

from msgspec.structs import replace

from scheduler_bridge.engines.embedded.arguments import one_line
from scheduler_bridge.protocol import Output, Sampling

CAPABILITIES = frozenset({"prompt_logprobs", "zero_tokens"})  # of either engine, under any launch
LOWEST_LOGPROB = -9999.0  # what OpenAI's API reports for an impossible token

_XGRAMMAR_LOCATION = re.compile(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ")


class Refusal(Exception):
    """The engine will not serve this request, however often it is sent."""


def finite(logprob: float | None) -> float:
    """In JSON, SGLang writes null for a logprob that is not finite."""
    return logprob if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too


def stop_ids(sampling: Sampling, eos_ids: frozenset[int]) -> frozenset[int]:
    return frozenset(sampling.stop_ids) if sampling.ignore_eos else eos_ids.union(sampling.stop_ids)


def cut_at_stop(output: Output, stops: frozenset[int]) -> Output:
    """End the reply at its first stop id. Under `ignore_eos`, SGLang runs past the request's own too."""
    if stops.isdisjoint(output.ids):
        return output
    end = next(at for at, token in enumerate(output.ids, 1) if token in stops)
    return replace(output, ids=output.ids[:end], logprobs=output.logprobs[:end], finish="stop")


def without_new_ids(output: Output) -> Output:
    """The end of a request for no new tokens. vLLM has to sample one all the same."""
    if output.finish == "error":
        return output
    return replace(output, ids=[], logprobs=[], finish=output.finish and "length")


def grammar_error(error: BaseException) -> ValueError:
    return ValueError(one_line(_XGRAMMAR_LOCATION.sub("", str(error))))
