"""The last hour by the minute, for the status page: first tokens, cache hits and lost prefixes."""

import math
from collections import Counter, defaultdict
from sqlite3 import Connection
from typing import Literal, TypeAlias

from msgspec import Struct

MINUTES = 60
# Times to the first token are counted in buckets this fine, so a percentile is within 2.2% of the truth.
BUCKETS_PER_DOUBLING = 16

# `first_tokens` is labelled with a bucket, and the last two with the cause of the loss.
Measure = Literal["prompt_tokens", "cached_tokens", "first_tokens", "lost_prompts", "lost_tokens"]
Amounts: TypeAlias = Counter[tuple[int, str, Measure, int | str]]  # by minute, key, measure and label


class Period(Struct):
    """The requests whose reply began in some span of time."""

    time: int  # its start, in Unix seconds
    requests: int
    prompt_tokens: int
    cached_tokens: int
    first_token_median_ms: float | None
    first_token_p95_ms: float | None


class Loss(Struct):
    cause: str  # as `Divergence.at`, or "reply"
    prompts: int
    tokens: int


class Hour(Struct):
    total: Period
    minutes: list[Period]  # oldest first; the last is still going on
    lost_prefixes: list[Loss]  # the most tokens first


def bucket_of(ms: float) -> int:
    return round(math.log2(ms) * BUCKETS_PER_DOUBLING) if ms > 1 else 0


def add_minutes(connection: Connection, amounts: Amounts, now: float) -> None:
    connection.executemany(
        """
        INSERT INTO minutes VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (minute, key, measure, label) DO UPDATE SET amount = amount + excluded.amount
        """,
        [(*names, amount) for names, amount in amounts.items()],
    )
    connection.execute("DELETE FROM minutes WHERE minute <= ?", [now // 60 - MINUTES])


def read_hour(connection: Connection, now: float, key: str | None) -> Hour:
    """Without `key`, of every key."""
    first = int(now // 60) - MINUTES + 1
    rows = connection.execute(
        """
        SELECT minute, measure, label, sum(amount) FROM minutes
        WHERE minute >= :first AND (:key IS NULL OR key = :key) GROUP BY minute, measure, label
        """,
        {"first": first, "key": key},
    )
    total: defaultdict[str, Counter[str]] = defaultdict(Counter)
    minutes: defaultdict[int, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for minute, measure, label, amount in rows:
        total[measure][label] += amount
        minutes[minute][measure][label] = amount
    return Hour(
        _period(first, total),
        [_period(minute, minutes[minute]) for minute in range(first, first + MINUTES)],
        [Loss(at, total["lost_prompts"][at], tokens) for at, tokens in total["lost_tokens"].most_common()],
    )


def _period(minute: int, measures: defaultdict[str, Counter[str]]) -> Period:
    buckets = measures["first_tokens"]
    return Period(
        time=minute * 60,
        requests=buckets.total(),
        prompt_tokens=measures["prompt_tokens"].total(),
        cached_tokens=measures["cached_tokens"].total(),
        first_token_median_ms=_percentile(buckets, 50),
        first_token_p95_ms=_percentile(buckets, 95),
    )


def _percentile(buckets: Counter[str], percent: int) -> float | None:
    left = buckets.total() * percent / 100
    for bucket in sorted(buckets, key=int):
        left -= buckets[bucket]
        if left <= 0:
            return round(math.pow(2, int(bucket) / BUCKETS_PER_DOUBLING), 1)
    return None
