import itertools

import pytest
from tokenizers import Tokenizer

from scheduler_bridge.engines.sim.cache import BlockCache
from scheduler_bridge.engines.sim.replies import Replies
from scheduler_bridge.errors import StartupError
from tests.bridge.rig import ask, prompt, smol

CLEAN = '{"text": "one\u2028é"}\n{"text": "two words"}\n'


def load(folder, content):
    (folder / "replies.jsonl").write_bytes(content)
    return Replies(smol(), folder / "replies.jsonl")


def take(replies, ids, resumed=0, count=12):
    return list(itertools.islice(replies.reply_to(ids, resumed), count))


@pytest.mark.parametrize(
    "saved", [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), "\n " + CLEAN.replace("\n", "\n\n").rstrip()]
)
def test_a_reply_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    replies, tokenizer = (
        load(tmp_path, saved.encode()),
        Tokenizer.from_file(str(smol().folder / "tokenizer.json")),
    )
    said = [take(replies, prompt(0)) for _ in range(3)]
    texts = [tokenizer.decode(ids[: ids.index(min(smol().eos_ids))]) for ids in said]
    assert texts == ["one\u2028é", "two words", "one\u2028é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"\n\n", "is empty"),
        (b'{"text": "a"}\n{"Text": "b"}', "line 2.*text"),
        (b'{"ids": [1, -1]}', "line 1"),
        (b'{"ids": [9999999]}', "line 1.*ids run from 0"),
        (b'{"ids": [1], "text": "a"}', "line 1.*either"),
        (b'[\n{"text": "a"}\n]', "line 1"),
        (b'{"text": "\\ud83d"}', "line 1"),
    ],
)
def test_a_bad_reply_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        load(tmp_path, content)


def test_a_reply_resumes_at_any_point_on_a_scheduler_at_another_line(tmp_path):
    replies = load(tmp_path, CLEAN.encode())
    whole = take(replies, prompt(0))
    for cut in range(1, 12):
        assert take(replies, prompt(0, 0, after=[*prompt(0), *whole[:cut]]), cut, 12 - cut) == whole[cut:]


def test_a_resumed_reply_is_the_one_that_goes_on_past_its_ids(tmp_path):
    replies = load(tmp_path, b'{"ids": [7, 8]}\n{"ids": [9]}\n{"ids": [7, 8, 5, 6]}')
    end = min(smol().eos_ids)
    assert take(replies, prompt(0), count=3) == [7, 8, end]
    assert take(replies, prompt(0, 0, after=[*prompt(0), 7, 8]), 2, 3) == [5, 6, end]
    assert take(replies, prompt(0), count=2) == [9, end]


def test_the_simulated_cache_is_bounded_and_salted():
    cache, (a, b) = BlockCache(6144), (prompt(seed, 4097) for seed in range(2))
    assert [cache.visit(ids, None) for ids in (a, a, b, a)] == [0, 4096, 0, 2048]
    assert cache.visit(a, "salt") == 0
    assert cache.used_tokens <= 6144


async def test_a_reply_is_cached_with_its_prompt(rig):
    fleet = await rig.fleet(rig.start())
    first = await ask(fleet, prompt(0, 64), max_tokens=65)
    replayed = await ask(fleet, prompt(1, 20, after=[*prompt(0, 64), *first.ids]))
    respelled = await ask(fleet, prompt(2, 20, after=[*prompt(0, 64), *first.ids[:40]]))
    assert (replayed.cached, respelled.cached) == (128, 96)
