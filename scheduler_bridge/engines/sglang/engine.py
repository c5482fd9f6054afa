"""Embeds `sglang.Engine`. Abort, load and limits are only on its tokenizer manager."""

import asyncio
import json
import os
import shlex
import signal
import time
from argparse import ArgumentParser
from array import array
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
import psutil
import xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import ShutdownReq
from sglang.srt.managers.tokenizer_manager import TokenizerManager, wait_for_schedulers_to_exit
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger
from sglang.version import __version__

from scheduler_bridge import engine_metrics
from scheduler_bridge.engines.embedded import reaper
from scheduler_bridge.engines.embedded.arguments import (
    additions,
    announce,
    engine_words,
    slots,
    starting,
    stated_options,
)
from scheduler_bridge.engines.embedded.images import sglang_prompt
from scheduler_bridge.engines.embedded.outputs import Refusal, grammar_error
from scheduler_bridge.engines.embedded.relay import Relay
from scheduler_bridge.engines.embedded.versions import version_warnings
from scheduler_bridge.engines.embedded.warm_up import warm_up
from scheduler_bridge.engines.interface import Channel, Start
from scheduler_bridge.engines.sglang import launch, requests
from scheduler_bridge.engines.sglang.state import State, prefill_steps, read_loads
from scheduler_bridge.errors import StartupError
from scheduler_bridge.grammars.client import grammars_for
from scheduler_bridge.images.pictures import Pictures
from scheduler_bridge.images.vision import offering_images, read_vision
from scheduler_bridge.model_files import ModelFiles, fetch
from scheduler_bridge.protocol import Constraint, EngineStats, Output, Submit
from scheduler_bridge.settings import SchedulerSettings

CHILD_FAILED = "one of SGLang's processes failed; its log is above"
COUNTERS_INTERVAL_S = 1.0


def server_args(settings: SchedulerSettings, files: ModelFiles) -> tuple[ServerArgs, dict[str, Any]]:
    """The whole launch, as SGLang's own parser reads it, and the options that the user gave."""
    parser = ArgumentParser(prog="SGLang")
    ServerArgs.add_cli_args(parser)
    words = engine_words(settings, launch.FLAGS["model"])
    merged = ConfigArgumentMerger(parser).merge_config_with_args(words) if "--config" in words else words
    stated = stated_options(parser, merged)
    added = additions(launch.arguments(settings, files, stated), stated)
    announce(
        f"adding to SGLang's arguments: {shlex.join(added)}", *launch.launch_notices(settings, files, stated)
    )
    return prepare_server_args([*words, *added]), stated


def _fail_launch(*_: object) -> None:
    raise StartupError(CHILD_FAILED)


class SGLangEngine:
    """Starts SGLang, and serves the scheduler's requests with it."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self._settings = settings
        self._files = fetch(settings.model, settings.revision)
        self.grammars = grammars_for(self._files)
        vision = read_vision(self._files)
        self._pictures = vision and Pictures(vision)
        self._child_failed = False
        self._preemptions = 0
        self._prefill_steps = (0, 0)
        self._counters_due_at = 0.0

        announce(*version_warnings("SGLang", __version__))
        os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"  # from before the temperature
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with starting("SGLang"):
            args, stated = server_args(settings, self._files)
            # A failing child sends SIGQUIT, which SGLang would answer by killing this process.
            args.custom_sigquit_handler = _fail_launch
            reaper.start()
            self._engine = Engine(server_args=args)
            if self._engine.tokenizer_manager is None:  # on the other nodes, `Engine` blocks until the end
                raise StartupError("SGLang's processes on this node have ended")
            self._manager: TokenizerManager = self._engine.tokenizer_manager
            self._state = state = State(self._engine.get_server_info())

            # SGLang takes both signals at its first call, and never again.
            self._loop: asyncio.AbstractEventLoop = self._engine.loop
            self._loop.remove_signal_handler(signal.SIGTERM)
            self._loop.remove_signal_handler(signal.SIGQUIT)
            signal.signal(signal.SIGTERM, on_sigterm)
            signal.signal(signal.SIGQUIT, self._note_child_failure)

            self._children = [psutil.Process(pid) for pid in self._engine.get_all_child_pids()]
            capabilities = ["engine_metrics", *(["thinking_budget"] if self._enforces_budgets() else [])]
            vocab_size = self._manager.model_config.vocab_size
            info = state.describe(vocab_size, self._manager.num_reserved_tokens, capabilities)
            self.info = offering_images(info, vision, state.image_limit if self._manager.mm_processor else 0)
            self.max_batch_requests = slots(settings, state.slots, is_stated="max_running_requests" in stated)
            announce(*launch.notices(settings, self.info.graph_max_context))
            if not stated.get("skip_server_warmup"):
                announce("warming SGLang up, which may compile kernels")
                self._loop.run_until_complete(warm_up(self, self.info))
            self._loop.run_until_complete(self._manager.freeze_gc())

    def _enforces_budgets(self) -> bool:
        # The budget is part of the filter that strict thinking builds from the parser's banned tokens.
        name = self._state.strict_parser
        return bool(
            name and ReasoningParser(name, tokenizer=self._manager.tokenizer).detector.think_excluded_tokens
        )

    def why_unable(self, request: Submit) -> str | None:
        return requests.why_unable(request, speculates=self._state.speculates)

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
        stall_timeout_s = self._settings.stall_timeout_beside(self.info.step_timeout_s)
        self._loop.run_until_complete(Relay(self, channel, self._files.eos_ids, stall_timeout_s).serve())
        # A death is reported first, since these can take a minute; SGLang then kills its processes at exit.
        self._loop.run_until_complete(self._stop_ranks())
        self._engine.shutdown()

    async def _stop_ranks(self) -> None:
        """`Engine.shutdown` only kills this node's processes. Those on other nodes wait for this message."""
        if watchdog := self._manager._subprocess_watchdog:
            watchdog.stop()
        await self._manager._async_dispatch_to_scheduler(ShutdownReq())
        await asyncio.to_thread(wait_for_schedulers_to_exit)

    async def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        if self._pictures and start.request.images:
            prompt = await sglang_prompt(start, self._pictures)
        elif self._state.arguments["log_requests"]:  # its log shortens only lists
            prompt = {"input_ids": start.ids.tolist()}
        else:  # SGLang turns a list into this array anyway, one int at a time
            prompt = {"input_ids": array("q", start.ids.astype(np.int64).tobytes())}
        arguments = requests.generate_arguments(start.request, stops, self._state.priority_sign)
        reader = requests.ChunkReader(start.request)
        chunks: Any = await self._engine.async_generate(**prompt, **arguments)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield reader.read(chunk)
        except ValueError as error:  # which SGLang's own server answers with a 400
            raise Refusal(str(error)) from error
        finally:
            self._preemptions += reader.retractions

    async def flush(self) -> bool:
        return bool((await self._manager.flush_cache(requests.FLUSH_WAIT_S)).success)

    async def report(self) -> tuple[EngineStats, Mapping[int, int]]:
        if (now := time.monotonic()) >= self._counters_due_at:
            self._counters_due_at = now + COUNTERS_INTERVAL_S
            self._prefill_steps = prefill_steps(
                await asyncio.to_thread(engine_metrics.of_subprocesses, "counter")
            )
        loads = [load.to_dict({"core"}) for load in await self._manager.get_loads()]
        return read_loads(loads, self._preemptions, self._prefill_steps)

    async def cause_of_death(self) -> str | None:
        # SGLang's own watchdog does not see the ranks below its data-parallel controller.
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                    continue
            return f"SGLang's process {child.pid} has exited"
        return CHILD_FAILED if self._child_failed else None

    def _note_child_failure(self, *_: object) -> None:
        self._child_failed = True
