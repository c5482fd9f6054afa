"""What `forebay serve` does on a uvicorn connection without going through ASGI, because it is faster.

Under any other server the scope has no `Direct`, and the app keeps to `receive` and `send`.
"""

from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

SCOPE_KEY = "forebay.direct"
_CHUNK, _LAST_CHUNK = b"%x\r\n%b\r\n", b"0\r\n\r\n"  # of HTTP/1.1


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

    def start(self, status: int, headers: list[tuple[bytes, bytes]], data: bytes, *, last: bool) -> bool:
        """Send a response's headers and first bytes in one system call. False leaves them to `send`.

        uvicorn would take two, and search each header for line ends, which ours never hold.
        """
        cycle = self._cycle
        has_no_body = cycle.scope["method"] == "HEAD" or status in (204, 304)
        if has_no_body or cycle.flow.write_paused or self._transport.is_closing():
            return False
        lines = [*map(b": ".join, cycle.default_headers + headers)]
        if not cycle.keep_alive:
            lines.append(b"connection: close")
        is_chunked = b"content-length" not in dict(headers)
        if is_chunked:
            lines.append(b"transfer-encoding: chunked")
            data = (_CHUNK % (len(data), data) if data else b"") + (_LAST_CHUNK if last else b"")
        self._transport.writelines((b"%b%b\r\n\r\n" % (STATUS_LINE[status], b"\r\n".join(lines)), data))
        cycle.response_started, cycle.chunked_encoding = True, is_chunked
        cycle.waiting_for_100_continue = False
        if last:
            self._complete()
        return True

    def write(self, data: bytes) -> bool:
        """Add some bytes to a stream that has started. False, with none written, if the socket is full."""
        if self._cycle.flow.write_paused or self._transport.is_closing():
            return False
        self._transport.write(_CHUNK % (len(data), data))
        return True

    def _complete(self) -> None:
        cycle = self._cycle
        cycle.response_complete = True
        cycle.message_event.set()
        if not cycle.keep_alive:
            self._transport.close()
        cycle.on_response()
