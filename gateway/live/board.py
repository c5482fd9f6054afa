"""The file in which workers show each other their live requests, and pass on orders to stop some."""

from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gateway.state.files import FileFormat

STALE_S = 3.0  # a worker that has not written for this long is taken for dead
# An agent repeats a stream that broke. Its conversation is refused for this long, so that its turn ends.
STOP_S = 15

LIVE_FILE = FileFormat(
    "live.sqlite3",
    (
        """
        CREATE TABLE workers (worker TEXT PRIMARY KEY, time REAL NOT NULL, requests BLOB NOT NULL);
        CREATE TABLE stops (stop TEXT PRIMARY KEY, time REAL NOT NULL, key TEXT, id TEXT);
        CREATE TABLE stopped (stop TEXT NOT NULL, time REAL NOT NULL, key TEXT NOT NULL, conversation TEXT)
        """,
    ),
)


class LiveRequest(Struct, kw_only=True):
    """A row of `GET /requests`. A new field needs a default: the release before may share the file."""

    id: str  # the gateway's own, which no other request has
    request_id: str
    key: str
    model: str
    route: str
    conversation: str | None
    time: float  # its arrival
    # "generating", or "waiting" for its first token. `states.py` refines that, by asking the scheduler.
    state: str
    scheduler: str | None
    wire_id: str | None  # its id at that scheduler
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_token_ms: float | None


class Stop(NamedTuple):
    """An order to end the requests that had arrived by its time, of one key or with one id or both."""

    stop: str
    time: float
    key: str | None
    id: str | None


class Stopped(NamedTuple):
    """A request that an order has ended."""

    stop: str
    time: float
    key: str
    conversation: str | None


_decode = msgspec.json.Decoder(list[LiveRequest]).decode


def publish(connection: Connection, worker: str, now: float, requests: bytes | None) -> None:
    connection.execute("DELETE FROM workers WHERE worker = ? OR time < ?", [worker, now - STALE_S])
    if requests:
        connection.execute("INSERT INTO workers VALUES (?, ?, ?)", [worker, now, requests])


def requests_of_others(connection: Connection, worker: str, now: float) -> list[LiveRequest]:
    query = "SELECT requests FROM workers WHERE worker != ? AND time >= ?"
    return [each for (data,) in connection.execute(query, [worker, now - STALE_S]) for each in _decode(data)]


def add_stop(connection: Connection, stop: Stop) -> None:
    for table in ("stops", "stopped"):
        connection.execute(f"DELETE FROM {table} WHERE time < ?", [stop.time - STOP_S])
    connection.execute("INSERT INTO stops VALUES (?, ?, ?, ?)", stop)


def add_stopped(connection: Connection, stopped: Iterable[Stopped]) -> None:
    connection.executemany("INSERT INTO stopped VALUES (?, ?, ?, ?)", stopped)


def recent_stops(connection: Connection, now: float) -> tuple[list[Stop], list[Stopped]]:
    stops = connection.execute("SELECT * FROM stops WHERE time >= ?", [now - STOP_S]).fetchall()
    stopped = connection.execute("SELECT * FROM stopped WHERE time >= ?", [now - STOP_S]).fetchall()
    return [Stop(*row) for row in stops], [Stopped(*row) for row in stopped]
