"""Embeds vLLM's `AsyncLLM`."""

import asyncio
import dataclasses
import importlib
import os
import shlex
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import vllm.envs
from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar
from vllm.version import __version__

from scheduler_bridge.engines.embedded import reaper
from scheduler_bridge.engines.embedded.arguments import (
    additions,
    announce,
    engine_words,
    server_notices,
    slots,
    starting,
    stated_options,
)
from scheduler_bridge.engines.embedded.images import vllm_prompt
from scheduler_bridge.engines.embedded.outputs import CAPABILITIES, Refusal, grammar_error
from scheduler_bridge.engines.embedded.relay import Relay
from scheduler_bridge.engines.embedded.versions import release, version_warnings
from scheduler_bridge.engines.embedded.warm_up import warm_up
from scheduler_bridge.engines.interface import Channel, Start
from scheduler_bridge.engines.vllm import launch, requests
from scheduler_bridge.engines.vllm.steps import StepCounter
from scheduler_bridge.errors import StartupError
from scheduler_bridge.grammars.client import grammars_for
from scheduler_bridge.images.pictures import Pictures
from scheduler_bridge.images.vision import offering_images, read_vision
from scheduler_bridge.model_files import ModelFiles, fetch
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Output, Submit
from scheduler_bridge.settings import SchedulerSettings

try:
    from vllm.entrypoints.common.cli_args import make_arg_parser
except ImportError:  # where 0.32 has it
    make_arg_parser = importlib.import_module("vllm.entrypoints.launchers.cli_args").make_arg_parser

ENVIRONMENT = {
    # As `vllm serve` does: a forked child would inherit this process's threads' locks and sockets.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # Its own ten minutes are too few to load V4.
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
}


def engine_args(settings: SchedulerSettings, files: ModelFiles) -> tuple[AsyncEngineArgs, dict[str, Any]]:
    """The whole launch, as `vllm serve` reads it, and the options that the user gave."""
    words = engine_words(settings, launch.FLAGS["model"])
    stated = stated_options(make_arg_parser(FlexibleArgumentParser(prog="vLLM")), words)
    if "model_tag" in stated:  # the model may follow the options, too
        stated["model"] = stated.pop("model_tag")
    added = additions(launch.arguments(settings, files, stated, on_cpu=current_platform.is_cpu()), stated)
    parsed = make_arg_parser(FlexibleArgumentParser(prog="vLLM")).parse_args([*words, *added])
    args: AsyncEngineArgs = AsyncEngineArgs.from_cli_args(parsed)
    args.model = stated.get("model", args.model)

    # Under `auto`, the first constrained request picks the backend for all later ones. This is set
    # after parsing because a dotted flag would replace the user's whole --structured-outputs-config.
    structured = args.structured_outputs_config
    if structured.backend not in ("auto", "xgrammar"):
        raise StartupError(
            f"the structured-output backend {structured.backend} after `--` conflicts with Forebay; "
            "remove it: constraints are written for xgrammar"
        )
    structured.backend = "xgrammar"
    read = {field.name for field in dataclasses.fields(args)} - {"served_model_name"}
    announce(
        f"adding to vLLM's arguments: {shlex.join(added)} --structured-outputs-config.backend xgrammar",
        *server_notices("vLLM", [option for option in stated if option not in read]),
    )
    return args, stated


class StepLogger(StatLoggerBase):  # type: ignore[misc]
    """vLLM calls `record` after every step of every rank, prefill chunks included."""

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, *_: Any, engine_idx: int = 0, **__: Any
    ) -> None:
        self._counter.record(scheduler_stats, iteration_stats, engine_idx)

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    """Starts vLLM, and serves the scheduler's requests with it."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._files = fetch(settings.model, settings.revision)
        self.grammars = grammars_for(self._files)
        vision = read_vision(self._files)
        self._pictures = vision and Pictures(vision)
        self._counter = counter = StepCounter()
        self._logprob_kinds = requests.LogprobKinds()
        self._log_due_at = 0.0
        self._runner = asyncio.Runner()

        announce(*version_warnings("vLLM", __version__))
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        with starting("vLLM"):
            args, stated = engine_args(settings, self._files)
            announce(*launch.notices(settings))
            reaper.start()
            # The usage context picks the batch sizes of a server.
            self._llm: AsyncLLM = AsyncLLM.from_engine_args(
                args,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[lambda *_: StepLogger(counter)],
            )
            config: VllmConfig = self._llm.vllm_config
            self.info = offering_images(_describe(config), vision, image_limit(config))
            self._rank_cache_tokens: int = config.cache_config.kv_cache_size_tokens or 0
            speculation, rank_slots = config.speculative_config, config.scheduler_config.max_num_seqs
            self._plain_speculation = speculation is not None and release(__version__) < (0, 35)
            drafts = (speculation.num_speculative_tokens or 0) if speculation else 0
            counter.most_decode_tokens = rank_slots * (1 + drafts)
            self.max_batch_requests = slots(
                settings, rank_slots * self.info.ranks, is_stated="max_num_seqs" in stated
            )
            announce("warming vLLM up, which may compile kernels")
            self._runner.run(warm_up(self, self.info))

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request.sampling, plain_speculation=self._plain_speculation)

    def check(self, constraint: Constraint) -> None:
        try:
            validate_xgrammar_grammar(SamplingParams(structured_outputs=_structured(constraint)))
        except Exception as error:
            raise grammar_error(error.__cause__ or error) from error

    def run(self, channel: Channel) -> None:
        stall_timeout_s = self._settings.stall_timeout_beside(self.info.step_timeout_s)
        self._runner.run(Relay(self, channel, self._files.eos_ids, stall_timeout_s).serve())
        # A death is reported first, since this takes seconds; vLLM then cleans up at exit.
        self._llm.shutdown()
        self._runner.close()  # ends vLLM's tasks, which would log an error when they are collected
        del self._llm  # its finalizer fails once the interpreter is being torn down

    async def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        request = start.request
        try:
            sampling = SamplingParams(
                **requests.sampling_arguments(start, stops, self._files.added_tokens.get("<think>")),
                structured_outputs=_structured(request.constraint) if request.constraint else None,
                output_kind=RequestOutputKind.DELTA,
                detokenize=False,
            )
            if self._pictures and request.images:
                (prompt,) = await self._llm.renderer.render_cmpl_async(
                    [await vllm_prompt(start, self._pictures)]
                )
            else:
                prompt = tokens_input(start.ids.tolist(), cache_salt=request.cache_salt)
            with self._logprob_kinds.admit(request.sampling):
                results = self._llm.generate(prompt, sampling, **requests.generate_arguments(request))
                async with aclosing(results):
                    async for result in results:
                        yield _to_output(start, result)
        except VLLMClientError as error:
            raise Refusal(str(error)) from error

    async def flush(self) -> bool:
        return bool(await self._llm.reset_prefix_cache())

    async def report(self) -> tuple[EngineStats, Mapping[int, int]]:
        # As `vllm serve` does. Its logger keeps every step's statistics of speculation until it logs them.
        if (now := time.monotonic()) >= self._log_due_at:
            self._log_due_at = now + vllm.envs.VLLM_LOG_STATS_INTERVAL
            await self._llm.do_log_stats()
        return self._counter.stats(self.info.ranks, self._rank_cache_tokens), self._counter.steps

    async def cause_of_death(self) -> str | None:
        return "one of vLLM's processes failed; its log is above" if self._llm.errored else None


def image_limit(config: VllmConfig) -> int:
    """On the images of one request."""
    multimodal = config.model_config.multimodal_config
    return int(multimodal.get_limit_per_prompt("image")) if multimodal else 0


def _structured(constraint: Constraint) -> StructuredOutputsParams:
    return StructuredOutputsParams(**requests.structured_arguments(constraint))


def _to_output(start: Start, result: RequestOutput) -> Output:
    completion = result.outputs[0]
    ids, rows = list(completion.token_ids), [_values(row) for row in completion.logprobs or ()]
    output = requests.to_output(
        start.request, ids, completion.finish_reason, rows, result.num_cached_tokens or 0
    )
    if output.ids and (scored := result.prompt_logprobs):  # in the first result only
        return replace(
            output, prompt_logprobs=requests.prompt_logprobs(start, lambda at: _values(scored[at] or {}))
        )
    return output


def _values(row: Mapping[int, Logprob]) -> dict[int, float]:
    return {token: entry.logprob for token, entry in row.items()}


def _describe(config: VllmConfig) -> EngineInfo:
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
        step_timeout_s=vllm.envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
        capabilities=CAPABILITIES.union(
            ["constraints", "engine_metrics"], ["thinking_budget"] if budgets else []
        ),
        details={
            "version": __version__,
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "tp_size": config.parallel_config.tensor_parallel_size,
            "chunked_prefill_size": config.scheduler_config.max_num_batched_tokens,
            "reasoning_parser": config.structured_outputs_config.reasoning_parser or None,
        },
    )
