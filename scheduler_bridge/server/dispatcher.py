"""A request's life at the scheduler: its acceptance or refusal, its wait, its outputs and its one end."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from scheduler_bridge.capacity import why_full
from scheduler_bridge.engines.interface import Cancel, Channel, Engine, Start
from scheduler_bridge.errors import LABEL_IN_USE
from scheduler_bridge.grammars.client import Grammars
from scheduler_bridge.protocol import (
    Accepted,
    Finish,
    Limits,
    Load,
    Output,
    Outputs,
    PrefixHashes,
    RankReport,
    Refused,
    ToGateway,
)
from scheduler_bridge.server.cache_admission.admission import CacheAdmission
from scheduler_bridge.server.checks import why_invalid
from scheduler_bridge.server.constraint_checks import ConstraintChecks
from scheduler_bridge.server.queue import FairQueue, QueuedRequest
from scheduler_bridge.server.ranks import Ranks

# Gateways skip cache queries while the backlog last heard is short, so a long prefill is announced at once.
ANNOUNCED_PREFILL_TOKENS = 16_384


class Dispatcher:
    """Accepts or refuses requests, starts them as slots come free, and sends their outputs to gateways.

    It runs on the server's loop, so that no answer waits for an engine step.
    """

    def __init__(
        self,
        engine: Engine,
        channel: Channel,
        limits: Limits,
        host_cache_ratio: float,
        send: Callable[[bytes, ToGateway], None],
        announce: Callable[[Load], None],
        grammars: Grammars | None = None,
    ) -> None:
        self.queue = FairQueue(limits.max_running_requests)
        self._admission = CacheAdmission(engine.info.ranks, limits, host_cache_ratio)
        self.ranks = Ranks(engine.info.ranks, self._admission)
        self.draining = False
        self._engine, self._channel, self._limits = engine, channel, limits
        self._send, self._announce = send, announce
        self._checks = ConstraintChecks(engine, grammars, self._admit)
        self._announced_queue: dict[str, tuple[int, int]] | None = None

    def load(self) -> Load:
        return Load(self.queue.running, self.queue.waiting(), self._channel.stats)

    def load_with_backlog(self) -> Load:
        """The load as gateways get it. It is slower than `load`, because it visits every request."""
        backlog = sum(each.to_prefill for each in self.queue.entries.values())
        held = self._admission.held_requests if self._admission.is_holding else None
        return replace(self.load(), backlog_tokens=backlog, held_requests=held)

    def admit_conversations(self) -> None:
        """Queue the requests that need wait no longer for cache room. Call it many times a second."""
        admission, stats, now = self._admission, self._channel.stats, time.monotonic()
        was_holding = admission.is_holding
        released = admission.release_all(now) if self.draining else admission.tick(stats, now)
        for request_id, rank in released:
            entry = self.queue.entries[request_id]
            entry.held = False
            if rank != (entry.request.rank or 0):
                entry.request = replace(entry.request, rank=rank)
            self._enqueue(entry)
        if admission.is_holding != was_holding:
            self._announce(self.load_with_backlog())

    def query_cache(self, prefix_hashes: PrefixHashes) -> list[RankReport]:
        return self.ranks.query_cache(
            prefix_hashes, chain(self.queue.entries.values(), self._checks.entries.values())
        )

    def is_label_in_use(self, owner: str, label: str, group: str) -> bool:
        return any(other.request.group != group for other in self.queue.labelled(owner, label))

    def submit(self, entry: QueuedRequest) -> None:
        request = entry.request
        if problem := why_invalid(request, len(entry.ids), self._engine.info) or self._engine.why_unable(
            request
        ):
            self._send(entry.peer, Refused(request.id, "invalid", problem))
        elif request.constraint is None:
            self._admit(entry)
        elif refusal := self._refusal(entry):
            self._send(entry.peer, refusal)
        else:
            self._checks.add(entry)

    def abort(self, peer: bytes, request_id: str | None = None) -> None:
        """Drop one of a gateway's requests, or all of them. The gateway needs no answer."""
        for held in (self._checks.entries, self.queue.entries):
            for each in list(held) if request_id is None else [request_id]:
                if (entry := held.get(each)) and entry.peer == peer:
                    self._drop(entry)
        self._advance()

    def end(self, entries: list[QueuedRequest], finish: Finish, error: str = "") -> None:
        """End requests ahead of the engine, and tell their gateways."""
        for entry in entries:
            self._drop(entry)
        self._advance()
        for entry in entries:
            waits_us = None if entry.has_told_waits else entry.tell_waits_us()
            self._send(
                entry.peer, Outputs([Output(entry.request.id, finish=finish, error=error, waits_us=waits_us)])
            )

    def drain(self) -> None:
        """Accept nothing more. Requests whose schemas are being checked can go elsewhere at once."""
        self.draining = True
        for entry in list(self._checks.entries.values()):
            self._checks.remove(entry)
            self._admit(entry)

    def deliver(self, outputs: list[Output]) -> None:
        by_peer: defaultdict[bytes, list[Output]] = defaultdict(list)
        now = time.monotonic()
        for output in outputs:
            # An engine may still send outputs for a request that has been aborted.
            if entry := self.queue.entries.get(output.id):
                if output.finish == "error":
                    output = replace(output, engine_lives=True)
                if turn := self._admission.turns.get(output.id):
                    output = self._admission.observe(turn, output, now)
                if not entry.has_told_waits and (output.ids or output.finish):
                    output = replace(output, waits_us=entry.tell_waits_us())
                by_peer[entry.peer].append(output)
                entry.to_prefill = 0
                if output.finish:
                    self.queue.remove(entry)
                    self._admission.leave(output.id, now)
        # Announce the new load first, or a client whose reply ends could be refused by an outdated one.
        self._advance()
        for peer, batch in by_peer.items():
            self._send(peer, Outputs(batch))

    def _admit(self, entry: QueuedRequest, refusal: Refused | None = None) -> None:
        if refusal := refusal or self._refusal(entry):
            self._send(entry.peer, refusal)
            return
        arrival = entry.request, entry.ids, entry.peer, time.monotonic()
        may_be_held = self._admission.is_holding
        if may_be_held and self._admission.arrive(*arrival):
            entry.held = True
            self.queue.add(entry)
        else:
            self._enqueue(entry)
        self._send(entry.peer, Accepted(entry.request.id))
        if not may_be_held:  # it is only watched, so neither the engine nor the gateway waits for that
            self._admission.arrive(*arrival)

    def _enqueue(self, entry: QueuedRequest) -> None:
        self.queue.add(entry)
        self.ranks.add(entry, self._channel.stats.cache_capacity_tokens)
        self._advance()
        if entry.request.prefix_hashes and entry.to_prefill >= ANNOUNCED_PREFILL_TOKENS:
            self._announce(self.load_with_backlog())

    def _refusal(self, entry: QueuedRequest) -> Refused | None:
        request = entry.request
        if self.draining:
            return Refused(request.id, "draining", "the scheduler is shutting down; try again shortly")
        if request.id in self.queue.entries or request.id in self._checks.entries:
            return Refused(request.id, "invalid", "this wire id is in use")
        if request.label is not None and self.is_label_in_use(request.owner, request.label, request.group):
            return Refused(request.id, "invalid", LABEL_IN_USE)
        full = why_full(self._limits, self.load(), request.owner, len(entry.ids))
        return Refused(request.id, "full", full) if full else None

    def _drop(self, entry: QueuedRequest) -> None:
        if entry.request.id in self._checks.entries:
            self._checks.remove(entry)
        else:
            self.queue.remove(entry)
            self._admission.leave(entry.request.id, time.monotonic())
            if entry.running:
                self._channel.put(Cancel(entry.request.id))

    def _advance(self) -> None:
        for entry in self.queue.release():
            self._channel.put(Start(entry.request, entry.ids))
            self._admission.start(entry.request.id, time.monotonic())
        # Gateways refuse early by the load they last heard, so it must be fresh whenever it can refuse.
        queue = self.queue.waiting() if self.queue.running >= self._limits.max_running_requests else None
        if queue != self._announced_queue:
            self._announced_queue = queue
            self._announce(self.load_with_backlog())
