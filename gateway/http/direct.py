"""What `forebay serve` does on a uvicorn connection without going through ASGI, because it is faster.

Under any other server the scope has no `Direct`, and the app keeps to `receive` and `send`.
"""

import asyncio
from collections.abc import Callable

from starlette.types import Message
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

SCOPE_KEY = "forebay.direct"


class Direct:
    """One request's access to its connection."""

    __slots__ = ("_cycle", "_transport", "on_chunk", "on_disconnect")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport = cycle, cycle.transport
        self.on_disconnect: Callable[[], None] | None = None
        self.on_chunk: Callable[[bytes], bool] | None = None  # False leaves the chunk to `receive`

    def take_body(self) -> bytes | None:
        """The whole body, if it has arrived already."""
        cycle = self._cycle
        if cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body = cycle.body, bytearray()
        return bytes(body)

    def offer(self, chunk: bytes) -> bool:
        """Hand some of the body to its reader, unless earlier bytes still wait for `receive`.

        uvicorn would copy it twice, pause the socket and wake the reader's task.
        """
        return self.on_chunk is not None and not self._cycle.body and self.on_chunk(chunk)

    def watch(self, on_disconnect: Callable[[], None]) -> bool:
        """Learn of a disconnect with no task waiting in `receive`. False if the client has left already."""
        self.on_disconnect = on_disconnect
        self._cycle.flow.resume_reading()  # a large body pauses it, and only a read sees the client leave
        return not self._transport.is_closing()

    async def send_together(self, start: Message, body: Message) -> None:
        """Send a response's headers and its first bytes in one system call, which wakes the client once."""
        cycle = self._cycle
        cycle.transport = _HoldingHeaders(cycle)  # type: ignore[assignment]
        try:
            await cycle.send(start)  # type: ignore[arg-type]
            await cycle.send(body)  # type: ignore[arg-type]
        finally:
            cycle.transport = self._transport

    def write(self, data: bytes) -> bool:
        """Add some bytes to a stream that has started. False, with none written, if the socket is full."""
        if self._cycle.flow.write_paused or self._transport.is_closing():
            return False
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))  # one chunk of HTTP/1.1
        return True


class _HoldingHeaders:
    """Stands in for the transport until uvicorn has written both the headers and some of the body."""

    __slots__ = ("_cycle", "_headers", "_transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._transport: asyncio.Transport = cycle.transport
        self._headers = b""

    def write(self, data: bytes) -> None:
        if self._headers:
            self._cycle.transport = self._transport
            self._transport.writelines((self._headers, data))
        else:
            self._headers = data
