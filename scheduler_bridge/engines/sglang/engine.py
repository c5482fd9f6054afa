"""Embeds `sglang.Engine`. Abort, load and limits are only on its tokenizer manager."""

import json
import os
import shlex
import signal
from argparse import ArgumentParser
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import psutil
import xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from scheduler_bridge.engines.embedded import reaper
from scheduler_bridge.engines.embedded.arguments import additions, announce, starting, stated_options
from scheduler_bridge.engines.embedded.outputs import grammar_error
from scheduler_bridge.engines.embedded.relay import Relay
from scheduler_bridge.engines.interface import Channel, Start
from scheduler_bridge.engines.sglang import launch, requests
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles, fetch
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Output, Submit
from scheduler_bridge.settings import SchedulerSettings

FLUSH_WAIT_S = 1.0  # SGLang flushes only when idle, which it becomes a step after its last output
CHILD_FAILED = "one of SGLang's processes failed; its log is above"


def server_args(settings: SchedulerSettings, files: ModelFiles) -> Any:
    """The whole launch, as SGLang's own parser reads it."""
    parser = ArgumentParser(prog="SGLang")
    ServerArgs.add_cli_args(parser)
    words = list(settings.engine_args)
    if "--config" in words:
        words = ConfigArgumentMerger(parser).merge_config_with_args(words)
    stated = stated_options(parser, words)
    added = additions(launch.arguments(settings, files, stated), stated)
    announce(f"adding to SGLang's arguments: {shlex.join(added)}")
    return prepare_server_args([*added, *settings.engine_args])


def _fail_launch(*_: object) -> None:
    raise StartupError(CHILD_FAILED)


class SGLangEngine:
    """Starts SGLang, and serves the scheduler's requests with it."""

    max_batch_requests = None

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._files = fetch(settings.model, settings.revision)
        self._child_failed = False
        self._preemptions = 0

        os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"  # from before the temperature
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with starting("SGLang"):
            args = server_args(settings, self._files)
            # A failing child sends SIGQUIT, which SGLang would answer by killing this process.
            args.custom_sigquit_handler = _fail_launch
            reaper.start()
            self._engine = Engine(server_args=args)
            self._manager = self._engine.tokenizer_manager
            if self._manager is None:  # on the other nodes of a launch, `Engine` blocks until the end
                raise StartupError(f"SGLang's processes on node {args.node_rank} have ended")
            server_info = self._engine.get_server_info()

        # SGLang takes both signals at its first call, and never again.
        self._engine.loop.remove_signal_handler(signal.SIGTERM)
        self._engine.loop.remove_signal_handler(signal.SIGQUIT)
        signal.signal(signal.SIGTERM, on_sigterm)
        signal.signal(signal.SIGQUIT, self._note_child_failure)

        self._children = [psutil.Process(pid) for pid in self._engine.get_all_child_pids()]
        self.info = self._describe(server_info["version"], server_info["internal_states"][0])
        announce(*launch.notices(settings, self.info.graph_max_context))

    def _describe(self, version: str, state: Mapping[str, Any]) -> EngineInfo:
        context_length = self._manager.max_req_len - self._manager.num_reserved_tokens
        capabilities = {"constraints"} if state["grammar_backend"] == "xgrammar" else set()
        # The budget is part of the filter that strict thinking builds from the parser's banned tokens.
        parser = state["enable_strict_thinking"] and state["reasoning_parser"]
        if (
            parser
            and ReasoningParser(parser, tokenizer=self._manager.tokenizer).detector.think_excluded_tokens
        ):
            capabilities.add("thinking_budget")
        shown = ("dtype", "tp_size", "chunked_prefill_size", "reasoning_parser")
        return EngineInfo(
            engine="sglang",
            context_length=context_length,
            max_prompt_tokens=min(self._manager.max_req_input_len, context_length - 1),
            vocab_size=self._manager.model_config.vocab_size,
            ranks=get_parallel().num_dp_ranks,
            graph_max_context=launch.graph_max_context(state, context_length),
            capabilities=frozenset(capabilities),
            details={
                "version": version,
                "prefill_graph_memory_gb": float(state["memory_usage"]["graph"]["prefill"]),
                **{name: state[name] for name in shown},
            },
        )

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request)

    def check(self, constraint: Constraint) -> None:
        try:
            if constraint.kind == "json_schema":
                validate_xgrammar_json_schema(json.loads(constraint.spec))
                xgrammar.Grammar.from_json_schema(constraint.spec)
            else:
                xgrammar.Grammar.from_structural_tag(constraint.spec)
        except Exception as error:
            raise grammar_error(error) from error

    def run(self, channel: Channel) -> None:
        relay = Relay(self, channel, self._files.eos_ids, self._settings.stall_timeout_s)
        self._engine.loop.run_until_complete(relay.serve())
        # A death is reported first, since this can take a minute; SGLang then runs it at exit.
        self._engine.shutdown()

    async def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        chunks = await self._engine.async_generate(**requests.generate_arguments(start, stops))
        retractions = 0
        async with aclosing(chunks):
            async for chunk in chunks:
                counted, retractions = retractions, chunk["meta_info"].get("num_retractions", retractions)
                self._preemptions += retractions - counted
                yield requests.to_output(start.request, chunk)

    async def flush(self) -> bool:
        return bool((await self._manager.flush_cache(FLUSH_WAIT_S)).success)

    async def report(self) -> tuple[EngineStats, Mapping[int, int]]:
        loads = await self._manager.get_loads()
        stats = EngineStats(
            cache_used_tokens=sum(load.num_used_tokens for load in loads),
            cache_capacity_tokens=sum(load.max_total_num_tokens for load in loads),
            preemptions=self._preemptions,
        )
        decode_steps = {load.dp_rank: int(load.decode_moments[0]) for load in loads if load.decode_moments}
        return stats, {
            load.dp_rank: load.total_prefill_steps + decode_steps.get(load.dp_rank, 0) for load in loads
        }

    def cause_of_death(self) -> str | None:
        # SGLang's own watchdog does not see the ranks below its data-parallel controller.
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                    continue
            return f"SGLang's process {child.pid} has exited"
        return CHILD_FAILED if self._child_failed else None

    def _note_child_failure(self, *_: object) -> None:
        self._child_failed = True
