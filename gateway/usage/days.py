"""The usage file, and its table of days. A day runs from midnight to midnight in UTC."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, date, datetime
from sqlite3 import Connection

from msgspec import Struct
from msgspec.structs import astuple

from gateway.state.files import FileFormat

DAY_S = 86_400
USAGE_FILE = FileFormat(
    "usage.sqlite3",
    (
        """
        CREATE TABLE days (
            day TEXT, key TEXT, model TEXT,
            requests INTEGER NOT NULL,
            prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL,
            completion_tokens INTEGER NOT NULL,
            PRIMARY KEY (day, key, model)
        ) WITHOUT ROWID;
        CREATE TABLE minutes (
            minute INTEGER, key TEXT, measure TEXT, label TEXT,
            amount INTEGER NOT NULL,
            PRIMARY KEY (minute, key, measure, label)
        ) WITHOUT ROWID
        """,
    ),
)


class DayUsage(Struct):
    """What one key used of one model on one day."""

    day: str  # as in 2026-01-31
    key: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt that a prefix cache served
    completion_tokens: int = 0
    charged_tokens: int = 0  # what counts against `tokens_per_day`


_CHARGED = "prompt_tokens - cached_tokens + completion_tokens"


def day_of(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).date().isoformat()


def add_days(connection: Connection, rows: Iterable[DayUsage]) -> None:
    connection.executemany(
        """
        INSERT INTO days VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, key, model) DO UPDATE SET
            requests = requests + excluded.requests,
            prompt_tokens = prompt_tokens + excluded.prompt_tokens,
            cached_tokens = cached_tokens + excluded.cached_tokens,
            completion_tokens = completion_tokens + excluded.completion_tokens
        """,
        [astuple(row)[:-1] for row in rows],
    )


def read_days(connection: Connection, since: date, until: date, key: str | None = None) -> list[DayUsage]:
    """Both days are included. Without `key`, every key is."""
    rows = connection.execute(
        f"""
        SELECT *, {_CHARGED} FROM days
        WHERE day BETWEEN :since AND :until AND (:key IS NULL OR key = :key) ORDER BY day, key, model
        """,
        {"since": since.isoformat(), "until": until.isoformat(), "key": key},
    )
    return [DayUsage(*row) for row in rows]


def charged_by_key(connection: Connection, day: str) -> Counter[str]:
    rows = connection.execute(f"SELECT key, sum({_CHARGED}) FROM days WHERE day = ? GROUP BY key", [day])
    return Counter(dict(rows))
