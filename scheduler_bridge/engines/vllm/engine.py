"""Embeds vLLM's `AsyncLLM`."""

import asyncio
import os
import shlex
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar

from scheduler_bridge.engines.embedded import reaper
from scheduler_bridge.engines.embedded.arguments import additions, announce, starting, stated_options
from scheduler_bridge.engines.embedded.outputs import grammar_error
from scheduler_bridge.engines.embedded.relay import Relay
from scheduler_bridge.engines.interface import Channel, Start
from scheduler_bridge.engines.vllm import launch, requests
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles, fetch
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Output, Submit
from scheduler_bridge.settings import SchedulerSettings


def engine_args(settings: SchedulerSettings, files: ModelFiles) -> Any:
    """The whole launch, as vLLM's own parser reads it."""

    def parser() -> Any:
        return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM"))

    stated = stated_options(parser(), settings.engine_args)
    added = additions(launch.arguments(settings, files, on_cpu=current_platform.is_cpu()), stated)
    args = AsyncEngineArgs.from_cli_args(parser().parse_args([*added, *settings.engine_args]))

    # Under `auto`, the first constrained request picks the backend for all later ones. This is set
    # after parsing because a dotted flag would replace the user's whole --structured-outputs-config.
    structured = args.structured_outputs_config
    if structured.backend not in ("auto", "xgrammar"):
        raise StartupError(
            f"the structured-output backend {structured.backend} after `--` conflicts with Forebay; "
            "remove it: constraints are written for xgrammar"
        )
    structured.backend = "xgrammar"
    announce(f"adding to vLLM's arguments: {shlex.join(added)} --structured-outputs-config.backend xgrammar")
    return args


class StepLog(StatLoggerBase):  # type: ignore[misc]
    """vLLM calls `record` after every step of every rank, prefill chunks included."""

    def __init__(self) -> None:
        self.steps: Counter[int] = Counter()
        self.cache_usage: dict[int, float] = {}
        self.preemptions = 0

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, *_: Any, engine_idx: int = 0, **__: Any
    ) -> None:
        if scheduler_stats:
            self.cache_usage[engine_idx] = scheduler_stats.kv_cache_usage
            # A rank also steps while all of its requests wait, which is no progress.
            self.steps[engine_idx] += bool(scheduler_stats.num_running_reqs)
        if iteration_stats:
            self.preemptions += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    """Starts vLLM, and serves the scheduler's requests with it."""

    max_batch_requests = None

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._files = fetch(settings.model, settings.revision)
        self._log = log = StepLog()
        self._logprob_kinds = requests.LogprobKinds()

        # As `vllm serve` does: a forked child would inherit this process's threads' locks and sockets.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        with starting("vLLM"):
            args = engine_args(settings, self._files)
            announce(*launch.notices(settings))
            reaper.start()
            # The usage context picks the batch sizes of a server.
            self._llm = AsyncLLM.from_engine_args(
                args, usage_context=UsageContext.OPENAI_API_SERVER, stat_loggers=[lambda *_: log]
            )
        config = self._llm.vllm_config
        self._rank_cache_tokens: int = config.cache_config.kv_cache_size_tokens or 0
        self._speculates = config.speculative_config is not None
        self.info = _describe(config)

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request.sampling, speculates=self._speculates)

    def check(self, constraint: Constraint) -> None:
        try:
            validate_xgrammar_grammar(SamplingParams(structured_outputs=_structured(constraint)))
        except Exception as error:
            raise grammar_error(error.__cause__ or error) from error

    def run(self, channel: Channel) -> None:
        relay = Relay(self, channel, self._files.eos_ids, self._settings.stall_timeout_s)
        runner = asyncio.Runner()
        runner.run(relay.serve())
        # A death is reported first, since this takes seconds; vLLM then cleans up at exit.
        self._llm.shutdown()
        runner.close()  # ends vLLM's tasks, which would log an error when they are collected
        del self._llm  # its finalizer fails once the interpreter is being torn down

    async def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        request = start.request
        sampling = SamplingParams(
            **requests.sampling_arguments(start, stops, self._files.added_tokens.get("<think>")),
            structured_outputs=_structured(request.constraint) if request.constraint else None,
            output_kind=RequestOutputKind.DELTA,
        )
        prompt = tokens_input(start.ids.tolist(), cache_salt=request.cache_salt)
        with self._logprob_kinds.admit(request.sampling):
            results = self._llm.generate(prompt, sampling, **requests.generate_arguments(request))
            async with aclosing(results):
                async for result in results:
                    yield requests.to_output(request, result)

    async def flush(self) -> bool:
        return bool(await self._llm.reset_prefix_cache())

    async def report(self) -> tuple[EngineStats, Mapping[int, int]]:
        stats = EngineStats(
            cache_used_tokens=round(sum(self._log.cache_usage.values()) * self._rank_cache_tokens),
            cache_capacity_tokens=self.info.ranks * self._rank_cache_tokens,
            preemptions=self._log.preemptions,
        )
        return stats, self._log.steps

    def cause_of_death(self) -> str | None:
        return "one of vLLM's processes failed; its log is above" if self._llm.errored else None


def _structured(constraint: Constraint) -> Any:
    return StructuredOutputsParams(**requests.structured_arguments(constraint))


def _describe(config: Any) -> EngineInfo:
    context_length = config.model_config.max_model_len
    budgets = config.reasoning_config is not None and config.reasoning_config.enabled
    graphs = (
        not current_platform.is_cpu() and config.compilation_config.cudagraph_mode.mixed_mode().name != "NONE"
    )
    return EngineInfo(
        engine="vllm",
        context_length=context_length,
        max_prompt_tokens=context_length - 1,
        vocab_size=config.model_config.get_vocab_size(),
        ranks=config.parallel_config.data_parallel_size,
        graph_max_context=context_length if graphs else None,
        capabilities=frozenset({"constraints", "thinking_budget"} if budgets else {"constraints"}),
        details={
            "version": vllm.__version__,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "tp_size": config.parallel_config.tensor_parallel_size,
            "chunked_prefill_size": config.scheduler_config.max_num_batched_tokens,
            "reasoning_parser": config.structured_outputs_config.reasoning_parser or None,
        },
    )
