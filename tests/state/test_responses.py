"""The store of responses, without a gateway."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

from gateway.errors import BodyTooLarge
from gateway.state.chunks import SharedText
from gateway.state.folder import StateFolder
from gateway.state.responses import RESPONSES_FILE, ResponseStore, StoredResponse

RESPONSE = StoredResponse(b'{"tools":"%b"}' % (b"t" * 5000), b'[{"out":1}]', b'{"status":"completed"}')


@pytest.fixture
def open_store(tmp_path):
    folder = StateFolder(tmp_path)
    yield lambda max_bytes=2**30, max_age_s=100: ResponseStore(
        folder.open(RESPONSES_FILE), max_bytes, max_age_s
    )
    folder.close()


@pytest.fixture
def held(tmp_path):
    """The bytes in the file's rows, once it is checked that the running count agrees."""

    def count():
        with closing(sqlite3.connect(tmp_path / RESPONSES_FILE.name)) as connection:
            counted, chunks, responses = connection.execute(
                """SELECT (SELECT total(bytes) FROM holdings), (SELECT total(length(data) + 256) FROM chunks),
                   (SELECT total(length(output) + length(rest) + 256) FROM responses)"""
            ).fetchone()
        assert counted == chunks + responses
        return counted

    return count


def history(turns, letter=b"x"):
    return SharedText(letter * 1000 * turns, range(1000, 1000 * turns, 1000))


async def test_growing_conversation_is_held_once_and_each_turn_outlives_the_others(open_store, held):
    store = open_store()
    for turn in range(1, 51):
        await store.put("ann", str(turn), history(turn), RESPONSE)
    assert held() < 50 * 1600 + 6000
    for turn in range(1, 50):
        assert await store.delete("ann", str(turn))
    assert await store.conversation("ann", "50") == (history(50).data, b'{"out":1}')
    assert await store.get("ann", "50") == RESPONSE
    assert await store.delete("ann", "50")
    assert held() == 0


async def test_another_worker_finds_a_response_and_another_key_does_not(open_store):
    await open_store().put("ann", "a", history(1), RESPONSE)
    other = open_store()
    assert await other.get("bob", "a") is await other.conversation("bob", "a") is None
    assert await other.outputs("bob", ["a"], 100) == {}
    assert not await other.delete("bob", "a")
    assert await other.outputs("ann", ["a", "gone"], 100) == {"a": RESPONSE.output}
    with pytest.raises(BodyTooLarge, match="larger than 5 bytes"):
        await other.outputs("ann", ["a"], 5)


async def test_busy_key_loses_its_own_oldest_responses(open_store, held):
    store = open_store(max_bytes=50_000)
    await store.put("quiet", "first", history(1), RESPONSE)
    for number in range(40):
        await store.put("busy", str(number), history(3, b"%c" % number), RESPONSE)
        assert held() <= 50_000
    await store.put("busy", "huge", history(50), RESPONSE)
    assert await store.get("quiet", "first") and await store.get("busy", "39")
    assert await store.get("busy", "0") is await store.get("busy", "huge") is None


async def test_expired_responses_are_gone_at_once_and_swept_later(open_store, held, monkeypatch):
    store = open_store(max_age_s=100)
    for number in range(150):
        await store.put("ann", str(number), history(1), RESPONSE)
    later = time.time() + 101
    monkeypatch.setattr(time, "time", lambda: later)
    await store.put("ann", "new", history(2), RESPONSE)
    assert await store.get("ann", "149") is None
    await store.sweep()
    assert (await store.conversation("ann", "new"))[0] == history(2).data
    await store.delete("ann", "new")
    assert held() == 0


async def test_input_that_is_written_early_is_invisible_until_its_response_ends(open_store, held):
    store = open_store()
    await store.begin("ann", "left", history(3))
    await store.abandon("left")
    assert held() == 0
    await store.begin("ann", "a", history(3))
    assert await store.conversation("ann", "a") is None
    await store.put("ann", "a", None, RESPONSE)
    assert (await store.conversation("ann", "a"))[0] == history(3).data


async def test_random_forks_deletions_and_evictions_never_change_an_input(open_store, held):
    rng, store, sent = random.Random(1), open_store(max_bytes=60_000), {}
    for name in map(str, range(400)):
        owner, parent = rng.choice([("ann", b""), ("bob", b""), *sent.values()])
        text = SharedText(parent + rng.randbytes(rng.choice([0, 10, 900])), [len(parent)])
        sent[name] = owner, text.data
        if is_early := rng.random() < 0.3:
            await store.begin(owner, name, text)
        await store.put(owner, name, None if is_early else text, RESPONSE)
        victim = rng.choice(list(sent))
        await store.delete(sent[victim][0], victim)
    found = {name: await store.conversation(owner, name) for name, (owner, _) in sent.items()}
    assert 10 < sum(map(bool, found.values())) < 200
    assert all(each[0] == sent[name][1] for name, each in found.items() if each)
    assert held() <= 60_000
