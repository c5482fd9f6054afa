"""Sending a generation's replies, as a stream or whole."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from gateway.errors import InvalidRequest, RequestError
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation
from gateway.http.direct import Direct
from gateway.http.exchange import EVENT_STREAM, Exchange, JsonResponse, to_json
from gateway.reply.events import Event
from gateway.settings.fields import GatewaySettings
from gateway.threads import by_size

logger = logging.getLogger("forebay.app")
_STREAM_HEADERS = (
    (b"content-type", EVENT_STREAM),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
MAX_UNREAD_STEPS = 65_536  # how far a slow client may fall behind
LOGPROBS_PER_STEP = 4  # that take as much memory as a step without any
MAX_KEPT_LOGPROBS = 2**24  # for a response that is not streamed: about 2 GB
BYTES_PER_TOKEN, BYTES_PER_LOGPROB = 8, 1024  # roughly, to choose where a whole reply is written


class Writer(Protocol):
    """One API's way of writing a reply. A stream is `open`, any number of `write`, and `close` or `fail`."""

    def open(self) -> bytes: ...

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        """`events` may be empty. The last call for a choice is the one where `choice.finish` is set."""

    def keep_alive(self) -> bytes: ...

    def close(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def whole(self) -> object:
        """The unstreamed answer, from each choice's `events`, ready for JSON."""


class GeneratedResponse:
    """The response of a route that generates: it sends what a submitted generation gives."""

    def __init__(
        self,
        generation: Generation,
        writer: Writer,
        settings: GatewaySettings,
        *,
        stream: bool,
        headers: tuple[tuple[bytes, bytes], ...] = (),
        before_end: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`before_end` is awaited once the writer has written the response's end, and before that is sent."""
        self._headers, self._before_end = headers, before_end
        self._generation, self._writer, self._settings, self._stream = generation, writer, settings, stream
        self._timer: asyncio.TimerHandle | None = None
        self._is_sending = self._is_over = False
        self._unsent = b""  # what `_pass_on` has left for the task to send
        self._quiet_ticks = 0

    async def __call__(self, exchange: Exchange) -> None:
        try:
            await (self._send_stream(exchange) if self._stream else self._send_whole(exchange))
        finally:
            if self._timer:
                self._timer.cancel()

    async def _send_whole(self, exchange: Exchange) -> None:
        generation, kept = self._generation, 0
        while generation.unfinished:
            await generation.change()
            for choice in generation.take_changed():
                if (
                    choice.unread[0].logprobs
                    and (kept := kept + _unread_logprobs(choice)) > MAX_KEPT_LOGPROBS
                ):
                    raise InvalidRequest(
                        f"logprobs: the response would hold more than {MAX_KEPT_LOGPROBS}; stream it"
                    )
                choice.events += choice.read()
                if choice.finish:
                    generation.finished(choice)
        size = sum(
            len(each.ids) * BYTES_PER_TOKEN
            + (len(each.logprobs) + len(each.prompt_logprobs)) * BYTES_PER_LOGPROB
            for each in generation.choices
        )
        body = await by_size(size, lambda: to_json(self._writer.whole()))
        if self._before_end:
            await self._before_end()
        await exchange.respond(JsonResponse(body), self._headers)

    async def _send_stream(self, exchange: Exchange) -> None:
        generation, direct = self._generation, exchange.direct
        data = self._writer.open() + self._read(exchange)
        if self._is_over and self._before_end:
            await self._before_end()
        if not (direct and self._is_over):  # a reply that goes out in one direct write needs no timer
            self._schedule_tick(exchange)
        self._is_sending = True
        await exchange.start(200, _STREAM_HEADERS + self._headers, data, last=self._is_over)
        while not self._is_over:
            self._is_sending = False
            generation.on_outputs = partial(self._pass_on, exchange, direct) if direct else None
            try:
                await generation.change()
            finally:
                generation.on_outputs = None
            data, self._unsent = self._unsent + self._read(exchange), b""
            if self._is_over and self._before_end:
                await self._before_end()
            if data or self._is_over or self._quiet_ticks > 1:
                self._is_sending = True
                await exchange.write(data or self._writer.keep_alive(), last=self._is_over)
                self._quiet_ticks = 0

    def _read(self, exchange: Exchange) -> bytes:
        """All that is ready, for one write. With the stream's last bytes it sets `_is_over`."""
        generation, writer, ready = self._generation, self._writer, []
        if self._is_over:
            return b""
        try:
            for choice in generation.take_changed():
                ready.append(writer.write(choice, choice.read()))
                if choice.finish:
                    generation.finished(choice)
            if not generation.unfinished:
                ready.append(writer.close())
                self._is_over = True
        except RequestError as error:
            self._is_over = True
            exchange.record.note_error(error)
            ready.append(writer.fail(error))
        return b"".join(ready)

    def _pass_on(self, exchange: Exchange, direct: Direct) -> None:
        """Write new outputs straight to the socket, while the request's task sleeps.

        Nearly every token goes this way, because waking the task adds a fifth to a token's cost.
        The task takes over at the stream's end, and when the socket is full.
        """
        generation = self._generation
        if generation.on_outputs is None:  # it has woken since this call was scheduled
            return
        try:
            data = self._read(exchange)
        except Exception:
            logger.exception("request %s failed", exchange.record.request_id)
            generation.on_outputs = None
            generation.fail(RequestError("the gateway failed; its log has the cause"))
            return
        if self._is_over or (data and not direct.write(data)):
            self._unsent, generation.on_outputs = data, None
            generation.wake()
        elif data:
            self._quiet_ticks = 0

    def _schedule_tick(self, exchange: Exchange) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._tick, exchange)

    @property
    def _tick_s(self) -> float:
        return self._settings.stream_keep_alive_s / 2

    def _tick(self, exchange: Exchange) -> None:
        """One timer watches the stream, because a time-out on each write would cost more than the write."""
        self._quiet_ticks += 1
        if self._is_sending and (
            (self._quiet_ticks - 1) * self._tick_s >= self._settings.client_timeout_s
            or sum(map(_unread_steps, self._generation.choices)) > MAX_UNREAD_STEPS
        ):
            exchange.abandon()
            return
        if self._quiet_ticks > 1:
            self._generation.wake()
        self._schedule_tick(exchange)


def _unread_logprobs(choice: Choice) -> int:
    positions = (each for output in choice.unread for each in output.logprobs)
    return sum(1 + len(each.top) + len(each.requested) for each in positions)


def _unread_steps(choice: Choice) -> int:
    return len(choice.unread) + _unread_logprobs(choice) // LOGPROBS_PER_STEP
