"""Carries the channel's commands to an engine's asyncio API, and its streams back."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Protocol

from msgspec.structs import replace

from scheduler_bridge.background import Retries, start_task
from scheduler_bridge.engines.embedded.arguments import one_line
from scheduler_bridge.engines.embedded.outputs import Refusal, cut_at_stop, stop_ids, without_new_ids
from scheduler_bridge.engines.interface import Cancel, Channel, Flush, Start, Stop
from scheduler_bridge.errors import EngineDied
from scheduler_bridge.protocol import EngineStats, Output

logger = logging.getLogger("forebay.scheduler")
POLL_S = 0.25
REPORT_TIMEOUT_S = 10.0


class Backend(Protocol):
    def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        """New ids as they come. Closing the generator aborts the request. It may raise `Refusal`."""

    async def flush(self) -> bool: ...

    async def report(self) -> tuple[EngineStats, Mapping[int, int] | None]:
        """The stats, and if it is known, for each rank a number that changes whenever it completes work."""

    async def cause_of_death(self) -> str | None: ...


class RankWatch:
    """Finds a hung rank. The scheduler cannot, because the other ranks keep the engine stepping."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._work: Mapping[int, int] = {}
        self._quiet_since: dict[int, float] = {}

    def observe(self, work: Mapping[int, int], busy: Iterable[int], now: float) -> bool:
        """Return whether any rank has advanced; raise if a busy one has not for too long."""
        advanced = {rank for rank, done in work.items() if done != self._work.get(rank, 0)}
        self._work = dict(work)
        self._quiet_since = {rank: self._quiet_since.get(rank, now) for rank in busy if rank not in advanced}
        for rank, since in self._quiet_since.items():
            if now - since > self._stall_timeout_s:
                raise EngineDied(f"rank {rank} has completed no step for {self._stall_timeout_s:g} s")
        return bool(advanced)

    def forget(self) -> None:
        self._quiet_since.clear()


class Relay:
    """Runs one task for each request, which reads the engine's stream and passes on its outputs."""

    def __init__(
        self,
        backend: Backend,
        channel: Channel,
        eos_ids: frozenset[int],
        stall_timeout_s: float,
        poll_s: float = POLL_S,
    ) -> None:
        self._poll_s = poll_s
        self._backend = backend
        self._channel = channel
        self._eos_ids = eos_ids
        self._watch = RankWatch(stall_timeout_s)
        self._streams: dict[str, asyncio.Task[None]] = {}  # at most --max-running-requests
        self._pinned: dict[str, int] = {}  # the rank of each stream that names one
        self._outputs_by_rank: Counter[int] = Counter()
        self._flushes: set[asyncio.Task[None]] = set()
        self._step: list[Output] = []

    async def serve(self) -> None:
        """Return on `Stop`; raise `EngineDied`."""
        # A task of its own, so that no command waits for a slow answer about the engine's health.
        watching = asyncio.create_task(self._watch_engine())
        try:
            while not watching.done():
                for command in await asyncio.to_thread(self._channel.receive, POLL_S):
                    match command:
                        case Start():
                            self._start(command)
                        case Cancel(id=request_id) if request_id in self._streams:
                            self._streams[request_id].cancel()
                        case Flush():
                            self._flushes.add(task := start_task(self._flush(command)))
                            task.add_done_callback(self._flushes.discard)
                        case Stop():
                            await self._cancel_all(watching)
                            return
            watching.result()
        finally:
            watching.cancel()

    async def _watch_engine(self) -> None:
        retries = Retries("reading the engine's statistics", self._poll_s)
        while not (cause := await self._backend.cause_of_death()):
            steps = None
            with retries:
                async with asyncio.timeout(REPORT_TIMEOUT_S):
                    self._channel.stats, steps = await self._backend.report()
            if steps is None:
                # Without them a long prefill looks like a hang, so only the engine's own watchdog may judge.
                self._watch.forget()
                self._channel.send([])
            elif self._watch.observe(
                Counter(steps) + self._outputs_by_rank, self._pinned.values(), time.monotonic()
            ):
                self._channel.send([])
            await asyncio.sleep(self._poll_s)
        raise EngineDied(cause)

    def _start(self, start: Start) -> None:
        request = start.request

        def forget(_: object) -> None:
            del self._streams[request.id]
            self._pinned.pop(request.id, None)

        self._streams[request.id] = task = start_task(self._stream(start))
        task.add_done_callback(forget)
        if request.rank is not None:
            self._pinned[request.id] = request.rank

    async def _stream(self, start: Start) -> None:
        request = start.request
        stops = stop_ids(request.sampling, self._eos_ids)
        has_cached_tokens = False
        try:
            async with aclosing(self._backend.generate(start, stops)) as outputs:
                async for output in outputs:
                    if has_cached_tokens:
                        output = replace(output, cached_tokens=None)
                    has_cached_tokens = has_cached_tokens or output.cached_tokens is not None
                    output = (
                        cut_at_stop(output, stops) if request.sampling.max_tokens else without_new_ids(output)
                    )
                    self._emit(output)
                    if request.rank is not None:
                        self._outputs_by_rank[request.rank] += 1
                    if output.finish:
                        return
            raise RuntimeError("the engine ended the reply without a reason")
        except Exception as error:
            # A dead engine's requests get no finish, which leaves the gateway free to move them.
            is_refusal = isinstance(error, Refusal)
            if is_refusal or not await self._backend.cause_of_death():
                reason = one_line(str(error) or repr(error))
                self._emit(Output(request.id, finish="error", error=reason, invalid=is_refusal))

    def _emit(self, output: Output) -> None:
        # A step wakes its streams in one turn of the loop, so they all run before this callback.
        if not self._step:
            asyncio.get_running_loop().call_soon(self._send_step)
        self._step.append(output)

    def _send_step(self) -> None:
        step, self._step = self._step, []
        self._channel.send(step)

    async def _flush(self, flush: Flush) -> None:
        flushed = False
        try:
            flushed = await self._backend.flush()
        except Exception:
            logger.exception("could not flush the engine's cache")
        finally:
            if not flush.done.cancelled():
                flush.done.set_result(flushed)

    async def _cancel_all(self, *others: asyncio.Task[None]) -> None:
        tasks = [*others, *self._streams.values(), *self._flushes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
