import numpy as np
import pytest

from scheduler_bridge import prefix_hashes
from scheduler_bridge.protocol import PrefixHashes
from scheduler_bridge.server import prefixes
from scheduler_bridge.server.prefixes import LIVE_FOR_S, Prefixes
from tests.bridge.rig import prompt


def add(memory, ids, capacity=10**7, now=0, salt=None, name=None):
    return memory.add(PrefixHashes(prefix_hashes.hash_prefixes(ids, salt), name), ids, capacity, now)


def report(memory, ids, now=0, salt=None, name=None):
    return memory.report(PrefixHashes(prefix_hashes.hash_prefixes(ids, salt), name), now)


@pytest.mark.parametrize("shared", [1, 64, 65, 2047, 2049, 33_333, 950_000])
def test_a_match_is_never_too_long_and_at_most_a_block_too_short(shared):
    memory, start = Prefixes(), prompt(0, shared)
    add(memory, prompt(1, 100, after=start))
    matched = report(memory, prompt(2, 100, after=start)).matched_tokens
    assert shared - max(64, shared / 32) < matched <= shared


@pytest.mark.parametrize("length", [1, 2, 64, 65, 66, 5000])
def test_the_next_turn_is_recognised_even_if_the_last_id_has_changed(length):
    memory, first = Prefixes(), prompt(0, length)
    add(memory, first)
    second = prompt(1, 10, after=first[:-1])
    assert add(memory, second) == length - 1
    assert (report(memory, second).conversations, report(memory, second).forks) == (1, 0)


def test_conversations_that_differ_within_one_block_are_told_apart():
    memory, system = Prefixes(), prompt(0, 20_000)
    for seed in range(1, 6):
        add(memory, prompt(seed, 5, after=system))
    sixth = prompt(6, 5, after=system)
    found = report(memory, sixth)
    assert (found.conversations, found.forks) == (5, 4)
    assert prefix_hashes.continued(sixth, found.matched_tokens, found.ends) is None
    assert report(memory, sixth, now=LIVE_FOR_S + 1).conversations == 0


def test_a_conversation_that_keeps_rewriting_its_last_message_is_not_a_shared_prompt():
    memory, history = Prefixes(), prompt(0, 102_350)
    add(memory, history[:90_000])
    for turn in range(1, 60):
        history = prompt(turn, 200, after=history)
        ids = prompt([turn, 1], 30, after=history)
        assert report(memory, ids).forks == 0
        add(memory, ids)


def test_nothing_matches_across_salts():
    memory, ids = Prefixes(), prompt(0, 1000)
    add(memory, ids, salt="a")
    for salt in (None, "", "b"):
        assert (report(memory, ids, salt=salt).matched_tokens, report(memory, ids, salt=salt).ends) == (0, [])


def test_the_least_recent_prompt_is_forgotten_first_and_from_its_end():
    memory, (a, b, c) = Prefixes(), (prompt(seed, 1025) for seed in range(3))
    for ids in (a, b, a, c):
        add(memory, ids, capacity=2560)
    assert [report(memory, ids).matched_tokens for ids in (a, b, c)] == [1024, 512, 1024]


def test_what_is_remembered_is_bounded_whatever_the_capacity(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_BLOCKS", 50)
    monkeypatch.setattr(prefixes, "MAX_CONVERSATIONS", 10)
    memory, lengths = Prefixes(), np.random.default_rng(0).integers(100, 500, 200)
    for seed, length in enumerate(lengths):
        add(memory, prompt(seed, length), name=seed)
    found = [report(memory, prompt(seed, length), name=seed) for seed, length in enumerate(lengths)]
    assert 0 < sum(each.matched_tokens for each in found) <= 50 * 64
    assert sum(each.named for each in found) == found[0].conversations == 10
