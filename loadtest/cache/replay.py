"""A SIMULATION in simulated time: the scheduler's own admission code before a model of an engine.

It is exact and takes seconds, so it serves for tests and for tuning. Like a real engine, and unlike `sim`,
this one runs only as many requests at once as its cache holds.
"""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np

from loadtest.cache.results import Result, Turn
from loadtest.cache.workloads import Scale, Task, system_tokens
from scheduler_bridge.engines.sim.cache import BlockCache
from scheduler_bridge.protocol import ID_DTYPE, EngineStats, Ids, Limits, Output, Sampling, Submit
from scheduler_bridge.server.cache_admission.admission import CacheAdmission

STEPS_PER_FILL = 48  # the prefill chunk, as a part of the cache
LIMITS = Limits(max_running_requests=256, max_queued_requests=1024, max_queued_tokens=2**40)


@dataclass(eq=False)
class _Client:
    task: Task
    ids: Ids  # every prompt and reply is a part of these
    length: int  # of the prompt
    turn: int = 0
    sent_at: float = 0.0
    cached_tokens: int = 0
    to_prefill: int = 0
    generated: int = 0


class Replay:
    """`real_tokens` is what the engine's cache holds, if that is not what it reports."""

    def __init__(
        self, scale: Scale, *, admits: bool, real_tokens: int | None = None, streamed: bool = True
    ) -> None:
        self.admission = CacheAdmission(1, LIMITS)
        self._scale, self._streamed = scale, streamed
        self._stats = EngineStats(cache_capacity_tokens=scale.cache_tokens if admits else 0)
        self._cache = BlockCache(scale.cache_tokens if real_tokens is None else real_tokens)
        self._result, self._now = Result(), 0.0
        self._due: list[tuple[float, str]] = []
        self._clients: dict[str, _Client] = {}
        self._queue: deque[str] = deque()
        self._running: dict[str, _Client] = {}

    def run(self, tasks: list[Task]) -> Result:
        random, scale = np.random.default_rng(0), self._scale
        system = random.integers(2**16, size=system_tokens(scale), dtype=ID_DTYPE)
        for name, task in zip(map(str, itertools.count()), tasks, strict=False):
            size = sum(task.new_tokens) + len(task.new_tokens) * scale.reply_tokens
            ids = np.concatenate([system, random.integers(2**16, size=size, dtype=ID_DTYPE)])
            self._clients[name] = _Client(task, ids, len(system) + task.new_tokens[0])
            heapq.heappush(self._due, (task.start_s, name))
        tick_at = 0.0
        while self._clients:
            if self._now >= tick_at:
                tick_at = self._now + scale.fill_s / 100
                self._queue.extend(each.id for each in self.admission.tick(self._stats, self._now))
            while self._due and self._due[0][0] <= self._now:
                self._send(*heapq.heappop(self._due))
            self._start()
            if self._running:
                self._step()
            else:
                self._now = min(tick_at, self._due[0][0]) if self._due else tick_at
        self._result.duration_s = self._now
        return self._result

    def _send(self, at: float, name: str) -> None:
        client = self._clients[name]
        task, client.sent_at = client.task, at
        request = Submit(
            id=name,
            sampling=Sampling(self._scale.reply_tokens),
            owner=task.key,
            priority=task.priority,
            buffer_number=int(name),
            streamed=self._streamed,
        )
        if not self.admission.arrive(request, client.ids[: client.length], b"", self._now):
            self._queue.append(name)

    def _start(self) -> None:
        shared = system_tokens(self._scale)
        while self._queue:
            client = self._clients[self._queue[0]]
            needed = shared + sum(each.length - shared for each in (client, *self._running.values()))
            if self._running and needed > self._scale.cache_tokens:
                return
            name = self._queue.popleft()
            turn = self.admission.turns.get(name)
            self.admission.start(name, client.sent_at + (turn.held_s if turn else 0))
            client.cached_tokens = self._cache.visit(client.ids[: client.length], None)
            client.to_prefill, client.generated = client.length - client.cached_tokens, 0
            self._running[name] = client

    def _step(self) -> None:
        chunk, done = self._scale.cache_tokens // STEPS_PER_FILL, 0
        for client in self._running.values():
            tokens = min(client.to_prefill, chunk - done)
            client.to_prefill -= tokens
            done += tokens
        self._now += self._scale.step_s + done / self._scale.prefill_tokens_per_s
        for name, client in list(self._running.items()):
            if not client.to_prefill:
                self._decode(name, client)

    def _decode(self, name: str, client: _Client) -> None:
        client.generated += 1
        turn, is_first = self.admission.turns.get(name), client.generated == 1
        if turn:
            output = Output(name, [0], cached_tokens=client.cached_tokens if is_first else None)
            self.admission.observe(turn, output, self._now)
        if is_first:
            result, waited_s = self._result, self._now - client.sent_at
            result.turns.append(Turn(client.task.kind, client.length, client.cached_tokens, waited_s))
            result.longest_held_s = max(result.longest_held_s, turn.held_s if turn else 0)
        if client.generated == self._scale.reply_tokens:
            self._finish(name, client)

    def _finish(self, name: str, client: _Client) -> None:
        del self._running[name]
        self.admission.leave(name, self._now)
        client.length += client.generated
        self._cache.visit(client.ids[: client.length], None)
        task = client.task
        if client.turn == len(task.pauses_s):
            self._result.tasks_s.append(self._now - task.start_s)
            del self._clients[name]
            return
        heapq.heappush(self._due, (self._now + task.pauses_s[client.turn], name))
        client.turn += 1
        client.length += task.new_tokens[client.turn]
