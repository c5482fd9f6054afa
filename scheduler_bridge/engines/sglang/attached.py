"""A running SGLang server, reached through its `/generate`."""

import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from scheduler_bridge import engine_metrics
from scheduler_bridge.engines.attached.client import ErrorAnswer, Unreachable, without_nulls
from scheduler_bridge.engines.attached.engine import AttachedEngine, Lack
from scheduler_bridge.engines.embedded.arguments import reasoning_family
from scheduler_bridge.engines.embedded.outputs import Refusal
from scheduler_bridge.engines.embedded.warm_up import own_request
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.engines.sglang import requests
from scheduler_bridge.engines.sglang.state import GRAPH_PASSES, State, prefill_steps, read_loads
from scheduler_bridge.errors import StartupError
from scheduler_bridge.protocol import EngineInfo, EngineStats, Output, Sampling, Submit

LOADS = "/v1/loads?include=core"
POLLS_PER_METRICS_PAGE = 5  # the page is costly to write


class AttachedSGLang(AttachedEngine):
    """Reads what the server can do from its `/server_info`, and streams each reply from its `/generate`."""

    name = "SGLang"
    health_path = "/ready"  # its /health generates a token
    parser_prefix = "deepseek-"

    async def describe(self) -> tuple[EngineInfo, list[Lack]]:
        self._state = state = State(await self._client.json("/server_info"))
        if state.arguments["disaggregation_mode"] != "null":
            raise StartupError(
                "--engine-url names a server that only prefills or only decodes; it must do both"
            )
        self._started_at = (await self._client.json(LOADS))["process_start_time"]
        self._preemptions = self._polls = 0
        self._prefill_steps = (0, 0)
        self._follows_reasoning = bool(state.arguments["reasoning_parser"])
        self.max_batch_requests = min(state.slots, self._settings.max_running_requests)

        family = reasoning_family(self._files)
        budgets = bool(family and state.strict_parser and await self.enforces_budgets())
        offers = [
            (
                state.has_xgrammar,
                "reply formats, strict tools and forced calls",
                "--grammar-backend xgrammar",
            ),
            (
                self._follows_reasoning or not family,
                "reply formats and forced calls while thinking",
                self.parser_flag,
            ),
            (
                budgets or family in (None, "r1"),
                "thinking budgets and strict thinking",
                f"{self.parser_flag} --enable-strict-thinking",
            ),
            (state.priority_sign, "priorities in its own queue", "--enable-priority-scheduling"),
            (
                state.arguments["incremental_streaming_output"],
                "streams of new ids only, so each token costs as much as the reply so far",
                "--incremental-streaming-output",
            ),
            (
                await self._logprobs_ignore_temperature(),
                "logprobs from before the temperature",
                "SGLANG_RETURN_ORIGINAL_LOGPROB=1",
            ),
            (
                state.arguments["enable_metrics"],
                "counts of graph and eager prefill steps",
                "--enable-metrics",
            ),
        ]
        capabilities = ["thinking_budget"] if budgets else []
        info = state.describe(self._files.vocab_size, state.most_reserved_tokens, capabilities)
        return info, [Lack(what, remedy) for offered, what, remedy in offers if not offered]

    async def _logprobs_ignore_temperature(self) -> bool:
        """A variable decides that, and the server does not report its variables."""
        values = []
        with suppress(Refusal, ErrorAnswer, LookupError):
            for temperature in (0.5, 2.0):
                outputs = await self.trial(
                    own_request([0], Sampling(1, temperature=temperature, top_logprobs=1))
                )
                values.append(outputs[0].logprobs[0].top[0][1])
            return math.isclose(*values, abs_tol=0.05)
        return True  # it gave no logprobs at all, which must not keep Forebay from attaching

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request, speculates=self._state.speculates) or super().why_unable(request)

    async def request(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        body: dict[str, Any] = requests.generate_arguments(start.request, stops, self._state.priority_sign)
        # Each event of a stream would repeat all of the prompt's logprobs.
        body["stream"] = start.request.sampling.prompt_logprobs_from is None
        body = without_nulls(
            body | {"input_ids": start.ids, "sampling_params": without_nulls(body["sampling_params"])}
        )
        reader = requests.ChunkReader(
            start.request, cumulative=not self._state.arguments["incremental_streaming_output"]
        )
        last = None
        try:
            async with aclosing(self._client.events("/generate", body, {})) as chunks:
                async for chunk in chunks:
                    if (output := reader.read(chunk)).finish:
                        last = output  # held until the response ends, which saves its connection
                    else:
                        yield output
        finally:
            self._preemptions += reader.retractions
            # SGLang takes seconds to notice a closed connection.
            if last is None and not self._cause_of_death:
                with suppress(Unreachable, ErrorAnswer):
                    await self._client.read("/abort_request", {"rid": start.request.id})
        if last:
            yield last

    async def flush(self) -> bool:
        with suppress(Unreachable, ErrorAnswer):
            await self._client.read(f"/flush_cache?timeout={requests.FLUSH_WAIT_S}", {})
            return True
        return False

    async def report(self) -> tuple[EngineStats, Mapping[int, int]]:
        answer = await self._client.json(LOADS)
        if answer["process_start_time"] != self._started_at:
            self._cause_of_death = f"SGLang at {self._url} has been replaced"
        if self._state.arguments["enable_metrics"] and self._polls % POLLS_PER_METRICS_PAGE == 0:
            page = await self._client.read("/metrics")
            self._prefill_steps = prefill_steps(engine_metrics.from_page(page, [GRAPH_PASSES]))
        self._polls += 1
        return read_loads(answer["loads"], self._preemptions, self._prefill_steps)
