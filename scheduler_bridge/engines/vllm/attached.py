"""A running vLLM server, reached through its `/v1/completions`, which every launch has.

vLLM says little of its launch, so what it can do is found out by trying.
"""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler_bridge import engine_metrics
from scheduler_bridge.engines.attached.client import ErrorAnswer, Unreachable, without_nulls
from scheduler_bridge.engines.attached.engine import ONE_TOKEN, AttachedEngine, Lack
from scheduler_bridge.engines.embedded.arguments import announce, reasoning_family
from scheduler_bridge.engines.embedded.outputs import CAPABILITIES, Refusal
from scheduler_bridge.engines.embedded.warm_up import own_request
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.engines.vllm import requests
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Ids, Output, Submit

CACHE_USAGE = "vllm:kv_cache_usage_perc"
CACHE_CONFIG = "vllm:cache_config_info"
PREEMPTIONS = "vllm:num_preemptions_total"
STEPS = "vllm:iteration_tokens_total_count"
FLUSH = "/reset_prefix_cache"
# Only the xgrammar backend reads a structural tag of this form.
TRIAL_TAG = Constraint(
    "structural_tag", '{"type":"structural_tag","format":{"type":"const_string","value":"ok"}}'
)


class AttachedVllm(AttachedEngine):
    """Learns what the server can do from trial requests, and streams each reply as a completion of ids."""

    name = "vLLM"
    health_path = "/health"
    parser_prefix = "deepseek_"

    async def describe(self) -> tuple[EngineInfo, list[Lack]]:
        self._logprob_kinds = requests.LogprobKinds()
        context_length = (await self._client.json("/v1/models"))["data"][0]["max_model_len"]
        version = (await self._client.json("/version"))["version"]
        counts_cached = (await self.trial(own_request([0], ONE_TOKEN)))[-1].cached_tokens is not None
        constraints = await self.why_refused(TRIAL_TAG) is None
        family = reasoning_family(self._files)
        self._follows_reasoning = budgets = bool(family and await self.enforces_budgets())
        # A route that takes only POST answers a GET with 405.
        flushes = await self._client.status(FLUSH) == 405
        ranks = len((await self._metrics())[CACHE_USAGE])

        offers = [
            (
                constraints,
                "reply formats, strict tools and forced calls",
                "--structured-outputs-config.backend xgrammar",
            ),
            (
                budgets or not family,
                "thinking budgets, and reply formats and forced calls while thinking",
                self.parser_flag,
            ),
            (counts_cached, "counts of cached tokens", "--enable-prompt-tokens-details"),
            (flushes, "a route for /flush_cache", "VLLM_SERVER_DEV_MODE=1, on a trusted network only"),
            (ranks, "statistics, by which to tell its ranks and its progress", "no --disable-log-stats"),
        ]
        announce(
            "vLLM does not say whether its queue follows priorities; that needs --scheduling-policy priority"
        )
        capabilities = {"constraints": constraints, "thinking_budget": budgets}
        info = EngineInfo(
            engine="vllm",
            context_length=context_length,
            max_prompt_tokens=context_length - 1,
            vocab_size=self._files.vocab_size,
            ranks=ranks or 1,
            capabilities=CAPABILITIES.union(name for name, offered in capabilities.items() if offered),
            details={"version": version},
        )
        return info, [Lack(what, remedy) for offered, what, remedy in offers if not offered]

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request.sampling, plain_speculation=False) or super().why_unable(request)

    async def request(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        request = start.request
        if (
            request.constraint
            and not request.reasoning
            and self._follows_reasoning
            and not self._closes_reasoning(start.ids)
        ):
            # This route cannot be told so, and the constraint would wait for a `</think>` that never comes.
            raise Refusal(
                "a prompt with a constraint must end its reasoning with </think> on an attached vLLM"
            )
        headers = {} if request.rank is None else {"X-data-parallel-rank": str(request.rank)}
        body = completion_body(start, stops, self._files.added_tokens.get("<think>"))
        last = None
        with self._logprob_kinds.admit(request.sampling):
            async with aclosing(self._client.events("/v1/completions", body, headers)) as chunks:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        if (output := _to_output(start, choice)).finish:
                            last = output
                        else:
                            yield output
                    if last and chunk.get("usage"):  # in a stream, it follows the reply's end
                        details = chunk["usage"].get("prompt_tokens_details") or {}
                        last = replace(last, cached_tokens=details.get("cached_tokens"))
        if last:
            yield last

    async def flush(self) -> bool:
        with suppress(Unreachable, ErrorAnswer):
            return bool((await self._client.json(FLUSH, {}))["success"])
        return False

    async def report(self) -> tuple[EngineStats, Mapping[int, int] | None]:
        metrics = await self._metrics()
        usage, capacity = metrics[CACHE_USAGE], metrics[CACHE_CONFIG]
        if not usage:
            return EngineStats(), None
        stats = EngineStats(
            cache_used_tokens=round(sum(share * capacity[rank] for rank, share in usage.items())),
            cache_capacity_tokens=round(sum(capacity.values())),
            preemptions=round(sum(metrics[PREEMPTIONS].values())),
        )
        # A chunk of a long prefill is not counted as a step, but it does fill the cache.
        return stats, {rank: round(metrics[STEPS][rank] + usage[rank] * capacity[rank]) for rank in usage}

    async def _metrics(self) -> dict[str, dict[int, float]]:
        """By name and rank. The value of CACHE_CONFIG is the cache's size in tokens."""
        found: dict[str, dict[int, float]] = {
            name: {} for name in (CACHE_USAGE, CACHE_CONFIG, PREEMPTIONS, STEPS)
        }
        for metric in engine_metrics.from_page(await self._client.read("/metrics"), found):
            for name, labels, value, *_ in metric.samples:
                if name == CACHE_CONFIG:
                    size = labels.get("kv_cache_size_tokens", "")
                    value = int(size) if size.isdigit() else 0
                found[name][int(labels["engine"])] = value
        return found

    def _closes_reasoning(self, ids: Ids) -> bool:
        think_id, end_id = (self._files.added_tokens[mark] for mark in ("<think>", "</think>"))
        marks = np.flatnonzero((ids == think_id) | (ids == end_id))
        return bool(marks.size and ids[marks[-1]] == end_id)


def completion_body(start: Start, stops: frozenset[int], think_id: int | None) -> dict[str, Any]:
    request = start.request
    streams = request.sampling.prompt_logprobs_from is None  # no stream has the prompt's logprobs
    body = requests.sampling_arguments(start, stops, think_id) | {
        "prompt": start.ids,
        "request_id": request.id,
        "priority": -request.priority,  # vLLM serves lower numbers first
        "cache_salt": request.cache_salt,
        "structured_outputs": request.constraint and requests.structured_arguments(request.constraint),
        "logit_bias": {str(token): bias for token, bias in request.sampling.logit_bias.items()} or None,
        "logprobs": request.sampling.top_logprobs,
        "stream": streams,
        "stream_options": {"include_usage": True} if streams else None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    return without_nulls(body)


def _to_output(start: Start, choice: Mapping[str, Any]) -> Output:
    tops = choice["logprobs"]["top_logprobs"] if choice.get("logprobs") else ()
    rows = [{int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()} for top in tops]
    output = requests.to_output(start.request, choice["token_ids"], choice.get("finish_reason"), rows, None)
    if not (output.ids and (scored := choice.get("prompt_logprobs"))):
        return output

    def row_at(at: int) -> dict[int, float]:
        return {int(token): entry["logprob"] for token, entry in scored[at].items()}

    return replace(output, prompt_logprobs=requests.prompt_logprobs(start, row_at))
