"""One worker's live requests: it counts their tokens, shows them to the other workers, and stops them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from sqlite3 import Connection

from gateway.admission.keys import ApiKeys
from gateway.errors import RequestStopped, Unauthorized
from gateway.generation.generation import Generation
from gateway.http.exchange import Exchange, to_json
from gateway.live import board
from gateway.live.board import LIVE_FILE, STOP_S, LiveRequest, Stop, Stopped
from gateway.state.database import StateUnavailable
from gateway.state.folder import StateFolder
from gateway.usage.ledger import Ledger, Meter
from scheduler_bridge.client.fleet import new_wire_id

SHARE_S = 0.5
STOP_PATIENCE_S = 2 * SHARE_S  # by then every worker has seen an order, and has said what it ended


@dataclass(slots=True)
class _Entry:
    exchange: Exchange
    conversation: str | None
    meter: Meter


class LiveRequests:
    """Every generation of this worker, from its submission to its end. Iterating gives those."""

    def __init__(self, state: StateFolder, ledger: Ledger) -> None:
        self._database, self._ledger = state.open(LIVE_FILE), ledger
        self._entries: dict[Generation, _Entry] = {}
        self._is_published = False
        self._unreported: list[Stopped] = []
        self._refused: set[tuple[str, str | None]] = set()  # stopped conversations, each with its key
        self._sharing = asyncio.Lock()

    @cached_property
    def _worker(self) -> str:
        """Chosen late, because a server may fork its workers from one app."""
        return new_wire_id()

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._entries)

    def add(self, generation: Generation, exchange: Exchange, conversation: str | None) -> None:
        key, record = exchange.key.name, exchange.record
        if self._refused and (key, conversation) in self._refused:
            raise RequestStopped(STOP_S)
        self._entries[generation] = _Entry(exchange, conversation, Meter(key, record.model or "", record))

    def remove(self, generation: Generation) -> None:
        """The ledger reads the record's token counts later, so fill them in before the next `await`."""
        meter = self._entries.pop(generation).meter
        if generation.is_accepted:
            self._ledger.count_ended(meter)

    def end_revoked(self, keys: ApiKeys) -> None:
        """A key whose secret was replaced counts as revoked too."""
        for generation, entry in self._entries.items():
            try:
                keys.identify(entry.exchange.headers)
            except Unauthorized:
                generation.fail(Unauthorized("this request's API key has been revoked"))

    async def of_all_workers(self, key: str | None) -> list[LiveRequest]:
        """Oldest first. Without `key`, every key's. Those of other workers are up to `SHARE_S` old."""
        others = await self._database.read(
            partial(board.requests_of_others, worker=self._worker, now=time.time())
        )
        found = [request for request in others + self._describe() if key in (None, request.key)]
        return sorted(found, key=lambda request: request.time)

    async def stop(self, *, key: str | None, request: str | None) -> int:
        """End the requests that have this key and this id, in every worker. Returns how many they were."""
        order = Stop(new_wire_id(), time.time(), key, request)
        await self._database.write(partial(board.add_stop, stop=order))
        await asyncio.shield(self.share())
        await asyncio.sleep(STOP_PATIENCE_S)
        _, stopped = await self._database.read(partial(board.recent_stops, now=order.time))
        return sum(each.stop == order.stop for each in stopped)

    async def tick(self) -> None:
        self._count_running()
        await self.share()

    async def share(self) -> None:
        """Carry out the orders to stop, and tell the other workers what runs here."""
        async with self._sharing:
            with suppress(StateUnavailable):
                self._obey(*await self._database.read(partial(board.recent_stops, now=time.time())))
                if self._entries or self._is_published or self._unreported:
                    await self._publish()

    def _obey(self, stops: list[Stop], stopped: list[Stopped]) -> None:
        self._refused = {(each.key, each.conversation) for each in stopped if each.conversation}
        latest = {(order.key, order.id): order for order in sorted(stops, key=lambda order: order.time)}
        for generation, entry in self._entries.items() if stops or stopped else ():
            key, conversation = entry.meter.key, entry.conversation
            for target in ((key, None), (None, generation.id), (key, generation.id)):
                order = latest.get(target)
                if order and entry.meter.record.time <= order.time and not generation.has_failed:
                    generation.fail(RequestStopped())
                    self._unreported.append(Stopped(order.stop, time.time(), key, conversation))
            if (key, conversation) in self._refused:  # a retry that reached this worker before the news did
                generation.fail(RequestStopped(STOP_S))
        self._refused |= {(each.key, each.conversation) for each in self._unreported if each.conversation}

    async def _publish(self) -> None:
        requests = to_json(self._describe()) if self._entries else None
        worker, stopped = self._worker, self._unreported

        def write(connection: Connection) -> None:
            board.publish(connection, worker, time.time(), requests)
            board.add_stopped(connection, stopped)

        await self._database.write(write)
        self._is_published, self._unreported = requests is not None, []

    def _count_running(self) -> None:
        for generation, entry in self._entries.items():
            usage = generation.usage()
            if usage.completion_tokens and generation.first_token_at and generation.is_accepted:
                first_token_ms = entry.meter.record.elapsed_ms(generation.first_token_at)
                self._ledger.count_running(entry.meter, usage[:3], first_token_ms)

    def _describe(self) -> list[LiveRequest]:
        return [_describe(*each) for each in self._entries.items() if not each[0].has_failed]


def _describe(generation: Generation, entry: _Entry) -> LiveRequest:
    record, usage = entry.meter.record, generation.usage()
    placement, first_token_at = generation.placement, generation.first_token_at
    return LiveRequest(
        id=generation.id,
        request_id=record.request_id,
        key=entry.meter.key,
        model=entry.meter.model,
        route=record.route,
        conversation=entry.conversation,
        time=record.time,
        state="generating" if first_token_at else "waiting",
        scheduler=placement and placement.link.address,
        wire_id=placement and placement.id,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        first_token_ms=first_token_at and record.elapsed_ms(first_token_at),
    )
