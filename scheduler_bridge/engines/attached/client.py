"""HTTP to the server at `--engine-url`."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp
import orjson

from scheduler_bridge.engines.embedded.arguments import one_line

CONNECT_TIMEOUT_S = 10.0
ANSWER_TIMEOUT_S = 30.0  # of all but replies, which may wait in the server's queue
KEEP_ALIVE_S = 2.0  # both servers close an idle connection after 5 s
MAX_ERROR_BYTES = 2**16


class Unreachable(ConnectionError):
    """No answer came, or it broke off."""


class ErrorAnswer(Exception):
    """An HTTP error, or an error event in a stream."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(one_line(message) or f"status {status}")
        self.status = status


class EngineClient:
    """Create it on the loop that is to use it. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url
        self._session = aiohttp.ClientSession(
            # --max-running-requests bounds the connections.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def close(self) -> None:
        await self._session.close()

    async def read(self, path: str, body: Mapping[str, Any] | None = None) -> bytes:
        """GET, or with a body POST."""
        async with self._request(path, body, {}, ANSWER_TIMEOUT_S) as response:
            return await response.read()

    async def json(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        return orjson.loads(await self.read(path, body))

    async def status(self, path: str) -> int:
        try:
            await self.read(path)
        except ErrorAnswer as error:
            return error.status
        return 200

    async def events(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]
    ) -> AsyncGenerator[Any, None]:
        """The JSON of each server-sent event, or of the one answer to a body that asks for no stream.

        Closing the generator early closes the connection.
        """
        async with self._request(path, body, headers, None) as response:
            if not body["stream"]:
                yield orjson.loads(await response.read())
                return
            async with aclosing(read_events(response.content.iter_any())) as events:
                async for event in events:
                    yield event

    @asynccontextmanager
    async def _request(
        self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str], timeout_s: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._url + path,
                data=None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY),
                headers={"Content-Type": "application/json", **headers},
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=CONNECT_TIMEOUT_S),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise ErrorAnswer(response.status, _message(await response.content.read(MAX_ERROR_BYTES)))
                yield response
        except TimeoutError as error:
            raise Unreachable("it did not answer in time") from error
        except aiohttp.ClientError as error:
            raise Unreachable(one_line(str(error) or repr(error))) from error


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Any, None]:
    """aiohttp's own lines have a limit, and one event may hold a whole prompt."""
    pending = bytearray()
    async for data in chunks:
        pending += data
        if b"\n" not in data:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):
                event = orjson.loads(line[len(b"data:") :])
                if error := event.get("error"):
                    raise _error_answer(error)
                yield event


def _error_answer(error: object) -> ErrorAnswer:
    """A proxy on the way may write the error as a string, or its code as a word."""
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    return ErrorAnswer(code if type(code) is int and code else 500, str(fields.get("message") or ""))


def _message(body: bytes) -> str:
    """Both servers write `{"error": {"message": ...}}`, but not for every error, and a proxy never does."""
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
