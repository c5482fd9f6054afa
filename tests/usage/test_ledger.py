"""Counting in memory and in the file, with a clock that the test moves."""

import asyncio
import random
import sqlite3
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime

import pytest
from msgspec.structs import astuple

from gateway.admission.keys import Key
from gateway.errors import QuotaExceeded
from gateway.observe.record import Divergence, Record
from gateway.state import files
from gateway.state.folder import StateFolder
from gateway.usage.ledger import Ledger, Meter

MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


class Workers:
    """Ledgers that share one folder and one clock."""

    def __init__(self, folder, stack):
        self.now, self._folder, self._stack = MIDNIGHT - 5400, folder, stack

    def start(self):
        return Ledger(self._stack.enter_context(closing(StateFolder(self._folder))), lambda: self.now)


@pytest.fixture
def workers(tmp_path):
    with ExitStack() as stack:
        yield Workers(tmp_path, stack)


def meter(prompt, cached, reply, key="ann", model="big", first_token_ms=100.0, **fields):
    tokens = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": reply}
    return Meter(key, model, Record("id", first_token_ms=first_token_ms, **tokens, **fields))


async def rows(ledger, key=None):
    return [astuple(row) for row in await ledger.days(date.min, date.max, key)]


async def test_workers_add_up_by_key_and_model(workers):
    one, other = workers.start(), workers.start()
    for ledger in (one, other):
        ledger.count_ended(meter(100, 60, 5))
    one.count_ended(meter(7, 0, 1, model="small"))
    other.count_ended(meter(9, 0, 2, key="bob"))
    await other.sync()
    ann = [("2026-02-28", "ann", "big", 2, 200, 120, 10, 90), ("2026-02-28", "ann", "small", 1, 7, 0, 1, 8)]
    assert await rows(one) == [*ann, ("2026-02-28", "bob", "big", 1, 9, 0, 2, 11)]
    assert await rows(other, "ann") == ann


async def test_a_reply_that_runs_past_midnight_is_counted_once_on_the_days_that_it_used(workers):
    ledger, request = workers.start(), meter(100, 60, 30)
    ledger.count_running(request, (100, 60, 10), 100.0)
    workers.now = MIDNIGHT
    ledger.count_running(request, (100, 60, 25), 100.0)
    ledger.count_ended(request)
    assert await rows(ledger) == [
        ("2026-02-28", "ann", "big", 1, 100, 60, 10, 50),
        ("2026-03-01", "ann", "big", 0, 0, 0, 20, 20),
    ]


async def test_cached_tokens_that_are_told_last_go_to_the_day_and_minute_of_their_prompt(workers):
    ledger, request = workers.start(), meter(100, 60, 30)
    workers.now = MIDNIGHT - 1
    ledger.count_running(request, (100, 0, 10), 100.0)
    workers.now = MIDNIGHT
    ledger.count_ended(request)
    with pytest.raises(QuotaExceeded):
        ledger.check_quota(Key("ann", tokens_per_day=20))
    assert await rows(ledger) == [
        ("2026-02-28", "ann", "big", 1, 100, 60, 10, 50),
        ("2026-03-01", "ann", "big", 0, 0, 0, 20, 20),
    ]
    minutes = (await ledger.last_hour(None)).minutes[-2:]
    assert [(each.prompt_tokens, each.cached_tokens) for each in minutes] == [(100, 60), (0, 0)]


async def test_a_request_for_zero_tokens_is_charged_and_leaves_the_share_of_cache_hits_alone(workers):
    ledger = workers.start()
    ledger.count_ended(meter(100, 60, 5))
    ledger.count_ended(meter(1000, 990, 0, first_token_ms=None))
    total = (await ledger.last_hour(None)).total
    assert (total.prompt_tokens, total.cached_tokens) == (100, 60)
    assert await rows(ledger) == [("2026-02-28", "ann", "big", 2, 1100, 1050, 5, 55)]


async def test_a_quota_counts_all_workers_and_models_but_no_cached_tokens_and_ends_at_midnight(workers):
    one, other, key = workers.start(), workers.start(), Key("ann", tokens_per_day=100)
    one.count_ended(meter(1000, 950, 9))
    await one.sync()
    await other.sync()
    other.count_ended(meter(30, 0, 10, model="small"))
    other.count_ended(meter(500, 0, 1, key="bob"))
    other.check_quota(key)
    other.count_ended(meter(1, 1, 1))
    with pytest.raises(QuotaExceeded, match="2026-03-01 00:00 UTC, in 1 h 30 min") as refusal:
        other.check_quota(key)
    assert refusal.value.resets_at == MIDNIGHT
    workers.now = MIDNIGHT
    other.check_quota(key)
    await other.sync()
    other.check_quota(key)


async def test_while_the_file_is_held_counts_wait_and_quotas_hold(workers, monkeypatch):
    monkeypatch.setattr(files, "BUSY_TIMEOUT_S", 0.01)
    ledger = workers.start()
    with closing(sqlite3.connect(ledger.database.path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        for _ in range(3):
            ledger.count_ended(meter(9, 0, 1))
            await ledger.sync()
        assert await rows(ledger) == []
        with pytest.raises(QuotaExceeded):
            ledger.check_quota(Key("ann", tokens_per_day=30))
    assert await rows(ledger) == [("2026-02-28", "ann", "big", 3, 27, 0, 3, 30)]
    ledger.check_quota(Key("ann", tokens_per_day=31))


async def test_cancelled_and_overlapping_syncs_lose_and_repeat_nothing(workers):
    ledger, chance = workers.start(), random.Random(1)
    for _ in range(200):
        ledger.count_ended(meter(2, 1, 1))
        syncing = asyncio.ensure_future(ledger.sync())
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
        syncing.cancel()
    assert await rows(ledger) == [("2026-02-28", "ann", "big", 200, 400, 200, 200, 400)]


async def test_the_last_hour_has_percentiles_hits_and_losses_of_one_key_or_all(workers):
    ledger = workers.start()
    ledger.count_ended(meter(5, 5, 1, first_token_ms=9e6))
    await ledger.sync()
    workers.now += 3600
    for ms in range(10, 1010, 10):
        ledger.count_ended(meter(10, 9, 1, first_token_ms=ms))
    ledger.count_ended(meter(1000, 0, 0, first_token_ms=None))  # it left before the cache was asked
    await ledger.sync()
    workers.now += 120
    for at, lost in (("tools", 7), ("system", 30), ("tools", 8)):
        ledger.count_ended(meter(100, 0, 1, key="bob", divergence=Divergence(at, None, lost)))

    ann, everyone = await ledger.last_hour("ann"), await ledger.last_hour(None)
    assert astuple(ann.total)[1:] == (100, 1000, 900, pytest.approx(500, 0.022), pytest.approx(950, 0.022))
    assert [minute.requests for minute in everyone.minutes] == [0] * 57 + [100, 0, 3]
    assert (everyone.minutes[-1].time, everyone.minutes[-2].first_token_median_ms) == (workers.now, None)
    assert [astuple(loss) for loss in everyone.lost_prefixes] == [("system", 1, 30), ("tools", 2, 15)]
    assert ann.lost_prefixes == []
    oldest = await ledger.database.read(lambda db: db.execute("SELECT min(minute) FROM minutes").fetchone())
    assert oldest == (workers.now // 60 - 2,)
