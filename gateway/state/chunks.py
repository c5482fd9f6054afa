"""Texts in SQLite that share their beginnings, so that a growing conversation is held once.

A chunk is some bytes that follow those of its parent. A text is named by its last chunk, and is found by a
digest of all of it. No two owners share a chunk. The table is declared in `responses.py`.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from xxhash import xxh3_128


class SharedText(NamedTuple):
    data: bytes | memoryview
    cuts: Sequence[int] = ()  # ascending lengths, at which a text that is held already may end


def put_text(connection: Connection, owner: str, text: SharedText) -> int:
    """Add only what follows the longest beginning that is held. Returns the text's last chunk."""
    data, hasher, hashed = memoryview(text.data), xxh3_128(), 0
    lengths: dict[bytes, int] = {}
    for cut in (*text.cuts, len(data)):
        hasher.update(data[hashed:cut])
        lengths[hasher.digest()] = hashed = cut
    held = connection.execute(
        f"SELECT digest, id FROM chunks WHERE owner = ? AND digest IN ({','.join('?' * len(lengths))})",
        (owner, *lengths),
    )
    length, chunk = max(((lengths[digest], chunk) for digest, chunk in held), default=(-1, None))
    if length < len(data):
        chunk = connection.execute(
            "INSERT INTO chunks (owner, digest, parent, data) VALUES (?, ?, ?, ?)",
            (owner, hasher.digest(), chunk, data[max(length, 0) :]),
        ).lastrowid
    assert isinstance(chunk, int)
    return chunk


def get_text(connection: Connection, chunk: int) -> bytes:
    rows = connection.execute(
        """WITH RECURSIVE chain(parent, data) AS (
               SELECT parent, data FROM chunks WHERE id = ?
               UNION ALL SELECT chunks.parent, chunks.data FROM chain JOIN chunks ON id = chain.parent)
           SELECT data FROM chain""",
        (chunk,),
    ).fetchall()
    return b"".join([data for (data,) in reversed(rows)])


def drop_text(connection: Connection, chunk: int | None) -> None:
    """Delete a text's chunks from its end backwards, up to the first that something else needs."""
    while unused := connection.execute(
        """SELECT parent FROM chunks WHERE id = :chunk
           AND NOT EXISTS (SELECT 1 FROM chunks WHERE parent = :chunk)
           AND NOT EXISTS (SELECT 1 FROM responses WHERE input = :chunk OR head = :chunk)""",
        {"chunk": chunk},
    ).fetchone():
        connection.execute("DELETE FROM chunks WHERE id = ?", (chunk,))
        (chunk,) = unused
