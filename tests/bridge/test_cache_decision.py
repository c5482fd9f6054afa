"""Cache admission without processes: the decision on plain data, and whole workloads in simulated time."""

import math
from dataclasses import replace

import numpy as np
import pytest

from loadtest.cache.replay import LIMITS, Replay
from loadtest.cache.workloads import GOOD, Scale, agents
from scheduler_bridge.prefix_hashes import hash_count, hash_prefixes
from scheduler_bridge.protocol import EngineStats, Limits, Output, PrefixHashes, Sampling, Submit
from scheduler_bridge.server.cache_admission.admission import CacheAdmission
from scheduler_bridge.server.cache_admission.conversations import Conversations
from scheduler_bridge.server.cache_admission.deciding import Cache, Claim, Footprint, decide
from scheduler_bridge.server.cache_admission.rank import MAX_UNSTREAMED_WAIT_S, MAX_WAIT_S, Rank
from tests.bridge.rig import prompt

NOW = 1000.0
CACHE = Cache(tokens=300, spare_tokens=0, fill_s=1, pause_s=1, max_wait_s=240)
SCALE = Scale(cache_tokens=98_304, prefill_tokens_per_s=49_152, step_s=0.04, reply_tokens=2, turns=30)


def placed(name, for_s=1, tokens=100, **fields):
    return Claim([(name, tokens)], placed_at=NOW - for_s, **{"used_at": math.inf} | fields)


def waiting(name, tokens=100, **fields):
    return Claim([(name, tokens)], waiting_since=NOW - 1, **fields)


def outcome(*claims):
    decision = decide(claims, CACHE, NOW)
    return [[each.parts[-1][0] for each in group] for group in (decision.admitted, decision.displaced)]


def test_a_place_is_kept_through_a_tool_call_and_lost_in_silence():
    others = placed(1), placed(2), waiting(4)
    assert outcome(placed(3, used_at=NOW - 5, quiet_at=NOW + 1), *others) == [[], []]
    assert outcome(placed(3, used_at=NOW - 5, quiet_at=NOW), *others) == [[4], [3]]


def test_a_shared_prefix_counts_once():
    line = [Claim([(0, 200), (name, 25)], waiting_since=name) for name in range(1, 7)]
    assert outcome(*line) == [[1, 2, 3, 4], []]


def test_the_longest_served_yields_once_it_has_had_its_share_and_only_to_somebody():
    full = placed(1, for_s=17, used_at=NOW - 5), placed(2, for_s=16.5), placed(3)
    assert outcome(*full) == [[], []]
    assert outcome(*full, waiting(4)) == [[4], [1]]


def test_a_newcomer_waits_until_the_engine_would_evict_the_one_that_left():
    left, in_a_call = Claim([(1, 100)], used_at=NOW - 0.2), placed(2, used_at=NOW - 0.5)
    assert outcome(left, in_a_call, placed(3), waiting(4)) == [[], []]
    assert outcome(left, placed(2), placed(3), waiting(4)) == [[4], []]


def test_a_higher_priority_takes_a_place_at_once_and_a_lower_one_never():
    full = [placed(name, for_s=name, used_at=NOW - 5) for name in (1, 2, 3)]
    assert outcome(*full, waiting(4), waiting(5, priority=1)) == [[5], [3]]
    assert outcome(*(replace(each, placed_at=0) for each in full), waiting(4, priority=-1)) == [[], []]


def test_a_key_with_one_conversation_neither_waits_behind_a_swarm_nor_yields_to_it():
    swarm = [placed(name, for_s=name, owner="swarm", used_at=NOW - 5) for name in (1, 2, 3)]
    assert outcome(*swarm, waiting(4, owner="swarm"), waiting(5, owner="ann")) == [[5], [3]]
    assert outcome(*swarm[:2], placed(5, for_s=99, owner="ann"), waiting(4, owner="swarm")) == [[], []]


def test_a_turn_that_is_due_goes_whatever_its_priority():
    assert outcome(*(placed(n, for_s=n) for n in (1, 2, 3)), waiting(4, priority=-9, due_at=NOW)) == [
        [4],
        [3],
    ]


def test_prompts_whose_hashes_collide_are_two_conversations():
    known, one, two = Conversations(), prompt(1, 4096), prompt(2, 4096)
    hashes = hash_prefixes(one, None)
    first = known.open_turn("ann", hashes, one)
    known.close_turn(first, NOW)
    second = known.open_turn("ann", hash_prefixes(two, None)[:32] + hashes[32:], two)
    known.close_turn(second, NOW)
    assert second is not first
    known.forget_idle(math.inf)
    assert not list(known)


def test_conversations_are_told_apart_and_what_they_share_counts_once():
    known, system = Conversations(), prompt(0, 8192)

    def turn(ids, owner="ann", salt=None):
        conversation = known.open_turn(owner, hash_prefixes(ids, salt), ids)
        known.close_turn(conversation, NOW)
        return conversation

    one, two = (prompt(seed, 4096, after=system) for seed in (1, 2))
    first, second = turn(one), turn(two)
    assert first is not second
    assert turn(prompt(3, 2048, after=one)) is first
    assert turn(prompt(4, 2560, after=two[:-512])) is second  # it rewrote its last message
    assert Footprint(Claim(known.parts(each)) for each in known).tokens == 8192 + 2 * 6144
    assert turn(prompt(3, 2048, after=one), owner="bob") is not first
    assert len(known.parts(turn(one, salt="apart"))) == 1
    known.forget_idle(NOW + 1)
    assert not any(vars(known).values())


def both(tasks, scale=SCALE, **options):
    return [Replay(scale, admits=admits, **options).run(tasks) for admits in (False, True)]


def test_agents_that_need_three_times_the_cache_run_three_times_as_fast():
    off, on = both(agents(18, SCALE))
    assert on.turns_per_s > 3 * off.turns_per_s
    assert on.hits > 0.8 > 0.2 > off.hits
    assert max(on.tasks_s) < np.median(off.tasks_s)


@pytest.mark.parametrize("name", GOOD)
def test_good_traffic_is_never_held(name):
    assert Replay(SCALE, admits=True).run(GOOD[name](SCALE)).longest_held_s == 0


def test_places_are_not_kept_through_tool_calls_that_cost_more_than_a_prefill():
    off, on = both(agents(24, replace(SCALE, turns=8), pause_fills=3))
    assert on.turns_per_s > 0.95 * off.turns_per_s


def test_a_cache_that_is_smaller_than_reported_is_found_out():
    off, on = both(agents(12, SCALE), real_tokens=SCALE.cache_tokens * 6 // 10)
    assert on.turns_per_s > 2 * off.turns_per_s


def test_holding_ends_when_the_engine_caches_nothing():
    replay = Replay(SCALE, admits=True, real_tokens=0)
    held = [each for each in replay.run(agents(12, SCALE)).turns if each.first_token_s > 5 * SCALE.fill_s]
    assert len(held) <= 12
    assert not replay.admission.is_holding


@pytest.mark.parametrize(("streamed", "bound_s"), [(True, MAX_WAIT_S), (False, MAX_UNSTREAMED_WAIT_S)])
def test_no_turn_waits_past_its_bound_even_below_a_higher_priority(streamed, bound_s):
    slow = replace(SCALE, prefill_tokens_per_s=1500, step_s=4, turns=40)
    tasks = [replace(task, priority=number % 2) for number, task in enumerate(agents(14, slow))]
    result = Replay(slow, admits=True, streamed=streamed).run(tasks)
    assert 0.9 * bound_s < result.longest_held_s <= bound_s + slow.step_s  # this one ticks only between steps


class Driver:
    """Sends turns of 8,192 tokens by hand, to ranks that each hold three of them."""

    def __init__(self, ranks=1, limits=LIMITS, host_cache_ratio=0):
        self.answer_s = 1.0
        self.admission, self.now = CacheAdmission(ranks, limits, host_cache_ratio), 0.0
        self._stats = EngineStats(cache_capacity_tokens=ranks * 28_000)
        self.tick()

    def tick(self, seconds=0.05):
        self.now += seconds
        return self.admission.tick(self._stats, self.now)

    def is_held(self, seed, tokens=8192, **fields):
        request = Submit(id=str(seed), sampling=Sampling(1), **fields)
        return self.admission.arrive(request, prompt(seed, tokens), b"", self.now)

    def answer(self, seed, cached_tokens):
        self.now += self.answer_s
        output = Output(str(seed), [0], cached_tokens=cached_tokens)
        self.admission.observe(self.admission.turns[str(seed)], output, self.now)
        self.admission.leave(str(seed), self.now)

    def crowd(self, cached_tokens=0):
        """Six conversations, each of which comes back at once. They stop once admission holds."""
        for seed in range(6):
            self.is_held(seed)
        for turn in range(18):
            self.answer(turn % 6, cached_tokens if turn >= 6 else 0)
            self.is_held(turn % 6)
            self.tick()
            if self.admission.is_holding:
                break
        return self


def test_holding_needs_the_engines_word_and_a_cache_that_is_too_small():
    assert Driver().crowd().admission.is_holding
    assert not Driver().crowd(cached_tokens=8000).admission.is_holding
    assert not Driver().crowd(cached_tokens=None).admission.is_holding
    assert not Driver(host_cache_ratio=2).crowd().admission.is_holding


def test_short_prompts_huge_prompts_and_begun_replies_are_never_held():
    driver = Driver().crowd()
    assert driver.is_held(10, 2048)
    assert not driver.is_held(11, 2047)
    assert not driver.is_held(12, 28_001)
    assert not driver.is_held(13, resumed=5)


def test_the_bound_holds_however_many_conversations_there_are(monkeypatch):
    driver = Driver().crowd()
    monkeypatch.setattr(f"{Rank.__module__}.DECISION_GAP_S", 10)  # as with tens of thousands of them
    assert driver.is_held(10, priority=-1)
    bound_at = driver.now + MAX_UNSTREAMED_WAIT_S
    while not driver.tick():
        assert driver.now < bound_at


def test_the_dispatcher_hears_at_once_when_holding_begins_again(monkeypatch):
    """It queues a request before it shows it to an admission that says it is not holding."""
    monkeypatch.setattr(f"{Rank.__module__}.DECISION_GAP_S", 1)
    driver = Driver().crowd()
    driver.admission.release_all(driver.now)
    driver.answer_s = 0.01
    for turn in range(18):
        driver.answer(turn % 6, 0)
        assert not driver.is_held(turn % 6)
        driver.tick(0.01)
        if driver.admission.is_holding:
            return
        assert not driver.is_held(10 + turn, 2048)
    pytest.fail("holding never began again")


def test_the_line_is_bounded():
    driver = Driver(limits=Limits(256, 2, 2**30)).crowd()
    assert [driver.is_held(seed) for seed in (10, 11, 12)] == [True, True, False]


def test_a_waiting_turn_moves_to_a_rank_with_room():
    driver = Driver(ranks=2).crowd()
    assert all(driver.is_held(seed) for seed in range(10, 14))
    assert driver.tick() == [("10", 1), ("11", 1), ("12", 1)]
    assert driver.admission.held_requests == 1


def test_room_on_another_rank_goes_to_the_higher_priority():
    driver = Driver(ranks=2).crowd()
    assert all(driver.is_held(seed, priority=-2) for seed in range(10, 13))
    assert driver.is_held(13, priority=-1)
    assert driver.tick() == [("10", 1), ("11", 1), ("13", 1)]


def test_a_turn_moves_with_its_own_prompt_when_a_longer_one_has_left():
    driver = Driver(ranks=2).crowd()
    admission, ids = driver.admission, prompt(10, 8192)
    longer = prompt(11, 8192, after=ids)
    assert driver.is_held(10)
    assert admission.arrive(Submit(id="fork", sampling=Sampling(1)), longer, b"", driver.now)
    admission.leave("fork", driver.now)
    assert driver.tick() == [("10", 1)]
    assert admission.turns["10"].conversation.hashes == hash_prefixes(ids, None)


def test_wrong_hashes_from_a_gateway_do_no_harm():
    driver, ids = Driver().crowd(), prompt(10, 8192)
    wrong = PrefixHashes([7] * hash_count(len(ids)))
    request = Submit(id="wrong", sampling=Sampling(1), prefix_hashes=wrong)
    assert driver.admission.arrive(request, ids, b"", driver.now)
    assert driver.admission.turns["wrong"].conversation.hashes == hash_prefixes(ids, None)


def test_a_shutdown_releases_the_whole_line():
    driver = Driver().crowd()
    assert all(driver.is_held(seed, priority=-1) for seed in (10, 11))
    assert driver.admission.release_all(driver.now) == [("10", 0), ("11", 0)]
    assert (driver.admission.is_holding, driver.admission.held_tokens) == (False, 0)


def test_holding_stops_when_the_overload_does():
    driver = Driver().crowd()
    assert driver.is_held(10)
    for seed in (*range(6), 10):
        driver.admission.leave(str(seed), driver.now)
    assert (driver.admission.held_requests, driver.admission.held_tokens) == (0, 0)
    driver.tick(60)
    assert not driver.admission.is_holding


@pytest.mark.parametrize("name", GOOD)
def test_good_traffic_that_follows_an_overload_does_not_keep_it_holding(name):
    scale = replace(SCALE, step_s=0.005)
    overload, good = agents(12, scale), GOOD[name]
    calm_at, lasts_s = (Replay(scale, admits=True).run(tasks).duration_s for tasks in (overload, good(scale)))
    later = [
        replace(task, start_s=calm_at + seed * lasts_s + task.start_s)
        for seed in range(2)
        for task in good(scale, seed=seed)
    ]
    replay = Replay(scale, admits=True)
    assert replay.run(overload + later).longest_held_s > 0
    assert not replay.admission.is_holding
