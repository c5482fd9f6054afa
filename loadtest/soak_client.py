"""The soak's HTTP client, which can leave in any phase, and its verdict on each answer."""

import asyncio
import json
import re

import httptools

from loadtest.soak_requests import Request

MAX_ERROR_BYTES = 1000
# The event with which each API ends a stream.
_LAST_EVENT = re.compile(
    rb"^(?:data: \[DONE\]|event: (?:message_stop|error|response\.(?:completed|incomplete|failed))\n.*)\n\n",
    re.MULTILINE,
)


class Answer:
    """httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self.status = 0  # stays 0 if the client leaves first
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.is_complete = False
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name] = value

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.is_complete = True


class Client:
    """One connection at a time, kept alive until the client leaves."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: Request, request_id: str) -> Answer:
        self._connection = self._connection or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._connection
        headers = {"host": "localhost", "x-request-id": request_id, "content-length": len(request.body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | request.headers).items())
        body = request.body[:-10] if request.kind == "leaves in its body" else request.body
        writer.write(f"POST {request.path} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        answer = Answer()
        while not answer.is_complete:
            if request.kind.startswith("leaves") and (answer.body or request.kind != "leaves in its stream"):
                self.close()
                break
            if not (data := await reader.read(2**16)):
                raise ConnectionError("the gateway hung up")
            answer.parser.feed_data(data)
        return answer

    def close(self) -> None:
        if self._connection:
            self._connection[1].close()
            self._connection = None


def fault_in(answer: Answer, request: Request, request_id: str) -> str | None:
    if not answer.status:
        return None
    if answer.headers.get(b"x-request-id") != request_id.encode():
        return "the answer to another request"
    if answer.status in (429, 503):
        return None if b"retry-after" in answer.headers else f"a {answer.status} without Retry-After"
    if answer.status not in request.expected:
        return f"status {answer.status}"
    if not answer.is_complete:
        return None
    if answer.status != 200 and len(answer.body) > MAX_ERROR_BYTES:
        return f"an error of {len(answer.body)} bytes"
    documents = [answer.body]
    if answer.headers[b"content-type"].startswith(b"text/event-stream"):
        if [event.end() for event in _LAST_EVENT.finditer(answer.body)] != [len(answer.body)]:
            return "a stream that does not end exactly once"
        documents = re.findall(rb"^data: (\{.*)", answer.body, re.MULTILINE)
    try:
        for document in documents:
            json.loads(document)
    except ValueError:
        return "an answer that is not JSON"
    return None
