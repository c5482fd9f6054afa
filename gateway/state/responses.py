"""The Responses API's stored responses: shared by the workers, apart by key, bounded in bytes and age.

Each response names its whole input, so none depends on an earlier one. Inputs share their beginnings
(`chunks.py`), so a turn adds only its new items, whether the client sent just those or its whole history.
"""

import time
from collections.abc import Collection
from sqlite3 import Connection
from typing import Any, NamedTuple

from gateway.errors import BodyTooLarge
from gateway.state.chunks import SharedText, drop_text, get_text, put_text
from gateway.state.database import Database
from gateway.state.files import FileFormat
from gateway.state.folder import StateFolder

SWEEP_S, SWEEP_BATCH = 60.0, 100

_VERSION_1 = """
CREATE TABLE responses (
    name TEXT PRIMARY KEY,   -- the random digits in its id, and in the ids of its items
    owner TEXT NOT NULL,     -- the name of a key
    created REAL NOT NULL,
    input INTEGER NOT NULL,  -- a chunk: JSON items, with commas between them and no brackets
    head INTEGER,            -- a chunk: an object with `instructions` and `tools`. NULL until it has ended
    output BLOB NOT NULL,    -- an array
    rest BLOB NOT NULL       -- an object with the response's other fields
);
CREATE INDEX responses_by_age ON responses (created);
CREATE INDEX responses_by_owner ON responses (owner, created);
CREATE INDEX responses_by_input ON responses (input);
CREATE INDEX responses_by_head ON responses (head);

CREATE TABLE chunks (
    id INTEGER PRIMARY KEY, owner TEXT NOT NULL, digest BLOB NOT NULL, parent INTEGER, data BLOB NOT NULL,
    UNIQUE (owner, digest)
);
CREATE INDEX chunks_by_parent ON chunks (parent);

-- The bytes of each owner. A row counts 256 more, for its other columns and its indexes.
CREATE TABLE holdings (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER chunk_added AFTER INSERT ON chunks BEGIN
    INSERT INTO holdings VALUES (new.owner, length(new.data) + 256)
    ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER chunk_deleted AFTER DELETE ON chunks BEGIN
    UPDATE holdings SET bytes = bytes - length(old.data) - 256 WHERE owner = old.owner;
END;
CREATE TRIGGER response_added AFTER INSERT ON responses BEGIN
    UPDATE holdings SET bytes = bytes + length(new.output) + length(new.rest) + 256 WHERE owner = new.owner;
END;
CREATE TRIGGER response_ended AFTER UPDATE ON responses BEGIN
    UPDATE holdings SET bytes = bytes + length(new.output) + length(new.rest) WHERE owner = new.owner;
END;
CREATE TRIGGER response_deleted AFTER DELETE ON responses BEGIN
    UPDATE holdings SET bytes = bytes - length(old.output) - length(old.rest) - 256 WHERE owner = old.owner;
END
"""
RESPONSES_FILE = FileFormat("responses.sqlite", (_VERSION_1,))
_VISIBLE = "FROM responses WHERE name = ? AND owner = ? AND created > ? AND head IS NOT NULL"


class StoredResponse(NamedTuple):
    """A response's JSON in three pieces. The head is held once for all the turns that repeat it."""

    head: bytes
    output: bytes
    rest: bytes


class ResponseStore:
    """One worker's way to the stored responses. To one key, another's responses do not exist."""

    def __init__(self, database: Database, max_bytes: int, max_age_s: float) -> None:
        self._database, self.max_bytes, self._max_age_s = database, max_bytes, max_age_s

    async def begin(self, owner: str, name: str, input: SharedText) -> None:
        """Write an input ahead of its response, which stays invisible until `put`."""
        await self._database.write(lambda connection: self._insert(connection, owner, name, input, None))

    async def put(self, owner: str, name: str, input: SharedText | None, response: StoredResponse) -> None:
        """`input` is None after `begin`. Once this returns, every worker finds the response."""

        def work(connection: Connection) -> None:
            if sum(map(len, response)) + (len(input.data) if input else 0) > self.max_bytes:
                _delete(connection, name)  # it would push out all others, and then go too
            elif input:
                self._insert(connection, owner, name, input, response)
            elif connection.execute("SELECT 1 FROM responses WHERE name = ?", (name,)).fetchone():
                connection.execute(
                    "UPDATE responses SET head = ?, output = ?, rest = ? WHERE name = ?",
                    (put_text(connection, owner, SharedText(response.head)), *response[1:], name),
                )
                self._make_room(connection)

        await self._database.write(work)

    async def abandon(self, name: str) -> None:
        """Undo `begin`."""
        await self._database.write(lambda connection: _delete(connection, name))

    async def get(self, owner: str, name: str) -> StoredResponse | None:
        def work(connection: Connection) -> StoredResponse | None:
            row = self._find(connection, "head, output, rest", owner, name)
            return StoredResponse(get_text(connection, row[0]), *row[1:]) if row else None

        return await self._database.read(work)

    async def conversation(self, owner: str, name: str) -> tuple[bytes, bytes] | None:
        """A response's input, and then its output: each as items with commas between them."""

        def work(connection: Connection) -> tuple[bytes, bytes] | None:
            row = self._find(connection, "input, output", owner, name)
            return (get_text(connection, row[0]), row[1][1:-1]) if row else None

        return await self._database.read(work)

    async def outputs(self, owner: str, names: Collection[str], max_bytes: int) -> dict[str, bytes]:
        """Of those that are found."""

        def work(connection: Connection) -> dict[str, bytes]:
            found, size = {}, 0
            for name in names:
                if row := self._find(connection, "output", owner, name):
                    found[name], size = row[0], size + len(row[0])
                    if size > max_bytes:
                        raise too_much_stored(max_bytes)
            return found

        return await self._database.read(work)

    async def delete(self, owner: str, name: str) -> bool:
        def work(connection: Connection) -> bool:
            if found := self._find(connection, "1", owner, name):
                _delete(connection, name)
            return bool(found)

        return await self._database.write(work)

    async def sweep(self) -> None:
        """Delete what has expired, a few at a time, so that no reply waits long for its own write."""

        def work(connection: Connection) -> bool:
            expired = connection.execute(
                "SELECT name FROM responses WHERE created <= ? LIMIT ?", (self._oldest(), SWEEP_BATCH)
            ).fetchall()
            for (name,) in expired:
                _delete(connection, name)
            return len(expired) == SWEEP_BATCH

        while await self._database.write(work):
            pass

    def _find(self, connection: Connection, columns: str, owner: str, name: str) -> Any:
        return connection.execute(f"SELECT {columns} {_VISIBLE}", (name, owner, self._oldest())).fetchone()

    def _oldest(self) -> float:
        return time.time() - self._max_age_s

    def _insert(
        self, connection: Connection, owner: str, name: str, input: SharedText, ended: StoredResponse | None
    ) -> None:
        head = put_text(connection, owner, SharedText(ended.head)) if ended else None
        output, rest = ended[1:] if ended else (b"", b"")
        row = name, owner, time.time(), put_text(connection, owner, input), head, output, rest
        connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._make_room(connection)

    def _make_room(self, connection: Connection) -> None:
        """The key that holds most loses its oldest, so a busy key cannot push out a quiet one's."""
        while connection.execute("SELECT total(bytes) FROM holdings").fetchone()[0] > self.max_bytes:
            (name,) = connection.execute(
                """SELECT name FROM responses
                   WHERE owner = (SELECT owner FROM holdings ORDER BY bytes DESC LIMIT 1)
                   ORDER BY created LIMIT 1"""
            ).fetchone()
            _delete(connection, name)


def open_store(folder: StateFolder, max_bytes: int, max_age_s: float) -> ResponseStore | None:
    """None if storing is off. The file is then neither made nor read."""
    return (
        ResponseStore(folder.open(RESPONSES_FILE), max_bytes, max_age_s) if max_bytes and max_age_s else None
    )


def too_much_stored(max_bytes: int) -> BodyTooLarge:
    return BodyTooLarge(f"input: with its stored items, larger than {max_bytes} bytes (--max-body-bytes)")


def _delete(connection: Connection, name: str) -> None:
    texts = connection.execute("SELECT input, head FROM responses WHERE name = ?", (name,)).fetchone()
    connection.execute("DELETE FROM responses WHERE name = ?", (name,))
    for chunk in texts or ():
        drop_text(connection, chunk)
