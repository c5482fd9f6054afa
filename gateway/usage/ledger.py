"""Counting each request's tokens, and holding keys to their quotas."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from sqlite3 import Connection

from gateway.admission.keys import Key
from gateway.errors import QuotaExceeded
from gateway.observe.record import Record
from gateway.state.database import StateUnavailable
from gateway.state.folder import StateFolder
from gateway.usage.days import DAY_S, USAGE_FILE, DayUsage, add_days, charged_by_key, day_of, read_days
from gateway.usage.minutes import Amounts, Hour, add_minutes, bucket_of, read_hour

logger = logging.getLogger("forebay.usage")
SYNC_S = 0.25


@dataclass(slots=True)
class Meter:
    """How much of one request has been counted. A long reply is counted in parts, while it runs."""

    key: str
    model: str
    record: Record
    counted: tuple[int, int, int] | None = None  # its prompt, cached and completion tokens
    day: str = ""  # when it was first counted
    minute: int = 0


@dataclass(slots=True)
class _Unwritten:
    """Sums, so that its size does not depend on the number of requests."""

    days: dict[tuple[str, str, str], DayUsage] = field(default_factory=dict)
    minutes: Amounts = field(default_factory=Counter)

    def row(self, day: str, key: str, model: str) -> DayUsage:
        if (row := self.days.get((day, key, model))) is None:
            row = self.days[day, key, model] = DayUsage(day, key, model)
        return row


class Ledger:
    """One worker's account of usage. It counts in memory, and `sync` adds that to the file of all workers.

    Each `sync` also reads back what every key has been charged today, so a quota is checked without the disk.
    """

    def __init__(self, state: StateFolder, clock: Callable[[], float] = time.time) -> None:
        self.database = state.open(USAGE_FILE)
        self._clock = clock
        self._ended: list[Meter] = []
        self._unwritten = _Unwritten()
        self._writing: _Unwritten | None = None  # kept until a write of it succeeds
        self._syncing = asyncio.Lock()
        self._day, self._minute = "", 0
        self._charged_today: Counter[str] = Counter()

    def count_ended(self, meter: Meter) -> None:
        """For a request whose record has its final tokens. The sums are made later, in a batch."""
        self._ended.append(meter)

    def count_running(self, meter: Meter, tokens: tuple[int, int, int], first_token_ms: float) -> None:
        """For a reply that has begun. Before that, nobody knows how much of its prompt was cached."""
        self._read_clock()
        self._count(meter, tokens, first_token_ms)

    def check_quota(self, key: Key) -> None:
        self._count_batch()
        if key.tokens_per_day is not None and self._charged_today[key.name] >= key.tokens_per_day:
            now = self._clock()
            raise QuotaExceeded(key.tokens_per_day, now, resets_at=int(now // DAY_S + 1) * DAY_S)

    async def days(self, since: date, until: date, key: str | None) -> list[DayUsage]:
        await self.sync()
        return await self.database.read(lambda connection: read_days(connection, since, until, key))

    async def last_hour(self, key: str | None) -> Hour:
        await self.sync()
        return await self.database.read(lambda connection: read_hour(connection, self._clock(), key))

    async def finish(self) -> None:
        await self.sync()
        if self._writing:
            logger.error("the latest usage is lost: %s", self.database.problem)

    async def sync(self) -> None:
        """If the file cannot be written, the counts wait in memory, and quotas go by this worker's own."""
        await asyncio.shield(self._sync())  # or a cancelled caller would leave a batch neither here nor there

    async def _sync(self) -> None:
        async with self._syncing:
            self._count_batch()
            with suppress(StateUnavailable):
                if self._writing:
                    await self._write(self._writing)
                if self._unwritten.days:
                    self._writing, self._unwritten = self._unwritten, _Unwritten()
                    await self._write(self._writing)
                day = self._day
                charged = await self.database.read(lambda connection: charged_by_key(connection, day))
                for row in self._unwritten.days.values():  # counted while the file was in use
                    charged[row.key] += row.charged_tokens if row.day == day else 0
                if day == self._day:
                    self._charged_today = charged

    async def _write(self, batch: _Unwritten) -> None:
        def add(connection: Connection) -> None:
            add_days(connection, batch.days.values())
            add_minutes(connection, batch.minutes, self._clock())

        await self.database.write(add)
        self._writing = None

    def _read_clock(self) -> None:
        now = self._clock()
        if (minute := int(now // 60)) != self._minute:
            self._minute = minute
            if (day := day_of(now)) != self._day:
                self._day, self._charged_today = day, Counter()

    def _count_batch(self) -> None:
        self._read_clock()
        while self._ended:
            meter = self._ended.pop()
            record = meter.record
            tokens = record.prompt_tokens, record.cached_tokens, record.completion_tokens
            self._count(meter, tokens, record.first_token_ms)

    def _count(self, meter: Meter, tokens: tuple[int, int, int], first_token_ms: float | None) -> None:
        """Cached tokens may be known only at the end. They still go to their prompt's day and minute."""
        key, minute, minutes = meter.key, self._minute, self._unwritten.minutes
        row = self._unwritten.row(self._day, key, meter.model)
        prompt, cached, completion = tokens
        if meter.counted:
            prompt -= meter.counted[0]
            cached -= meter.counted[1]
            completion -= meter.counted[2]
        else:
            meter.day, meter.minute = self._day, minute
            row.requests += 1
            if first_token_ms is not None:
                minutes[minute, key, "first_tokens", bucket_of(first_token_ms)] += 1
            if divergence := meter.record.divergence:
                minutes[minute, key, "lost_prompts", divergence.at] += 1
                minutes[minute, key, "lost_tokens", divergence.at] += divergence.lost_tokens
            elif lost_tokens := meter.record.changed_reply_tokens:
                minutes[minute, key, "lost_prompts", "reply"] += 1
                minutes[minute, key, "lost_tokens", "reply"] += lost_tokens
        meter.counted = tokens
        prompt_row = row if meter.day == self._day else self._unwritten.row(meter.day, key, meter.model)
        prompt_row.prompt_tokens += prompt
        prompt_row.cached_tokens += cached
        self._charge(prompt_row, prompt - cached)
        row.completion_tokens += completion
        self._charge(row, completion)
        if first_token_ms is not None and (prompt or cached):
            minutes[meter.minute, key, "prompt_tokens", ""] += prompt
            minutes[meter.minute, key, "cached_tokens", ""] += cached

    def _charge(self, row: DayUsage, tokens: int) -> None:
        row.charged_tokens += tokens
        if row.day == self._day:
            self._charged_today[row.key] += tokens
