"""The one client that every server is measured with. It is bare, so that it adds little to any side."""

import selectors
import socket
import time
from collections.abc import Sequence
from typing import Self
from urllib.parse import urlsplit

import httptools
import msgspec

from loadtest.workload import Json

CHAT = "/v1/chat/completions"


def post(body: Json, path: str = CHAT) -> bytes:
    data = msgspec.json.encode(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


class Connection:
    def __init__(self, url: str) -> None:
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.status = 0
        self.chunks: list[bytes] = []
        self.arrivals: list[float] = []  # of each read
        self._parser = httptools.HttpResponseParser(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def begin(self, request: bytes) -> None:
        self.status, self.chunks, self.arrivals = 0, [], []
        self.socket.sendall(request)

    def read(self) -> None:
        if not (data := self.socket.recv(2**18)):
            raise ConnectionError("the server closed the connection")
        self.arrivals.append(time.perf_counter())
        self._parser.feed_data(data)

    def round_trip(self, request: bytes, expect: Sequence[int] = (200,)) -> float:
        """Seconds from the first byte sent to the last one read."""
        started = time.perf_counter()
        self.begin(request)
        while not self.status:
            self.read()
        elapsed = time.perf_counter() - started
        self.check(expect)
        return elapsed

    def check(self, expect: Sequence[int] = (200,)) -> None:
        tail = b"".join(self.chunks[-3:])[-600:]
        if self.status not in expect or (self.status == 200 and b'"error":{' in tail):
            raise RuntimeError(f"unexpected answer {self.status}: {tail!r}")


def stream_together(connections: Sequence[Connection], request: bytes) -> None:
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            connection.begin(request)
            selector.register(connection.socket, selectors.EVENT_READ, connection)
        while selector.get_map():
            if not (ready := selector.select(timeout=120)):
                raise TimeoutError("the streams fell silent")
            for key, _ in ready:
                key.data.read()
                if key.data.status:
                    key.data.check()
                    selector.unregister(key.fileobj)
