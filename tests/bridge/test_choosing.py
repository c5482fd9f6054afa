from collections import Counter

from scheduler_bridge.client.choosing import Candidate, choose


def best(*candidates, tokens):
    return choose(candidates, tokens)[0]


def test_a_conversation_returns_to_its_prefix_however_many_others_live_there():
    home = Candidate(matched_tokens=20_300, familiar=True, conversations=90, requests=5)
    assert best(Candidate(matched_tokens=20_000, forks=40), home, tokens=20_400) == 1


def test_a_conversation_leaves_only_when_the_queue_costs_more_than_prefilling_again():
    def stays(**queue):
        return best(Candidate(matched_tokens=20_000, familiar=True, **queue), Candidate(), tokens=21_000) == 0

    assert stays(backlog_tokens=19_000)
    assert not stays(backlog_tokens=50_000)
    assert stays(queued_per_slot=0.05)
    assert not stays(queued_per_slot=1)


def test_a_conversation_that_rewrote_its_last_turn_still_returns():
    shared = Candidate(matched_tokens=20_000, forks=40)
    assert best(shared, Candidate(matched_tokens=24_000, conversations=50), tokens=25_000) == 1


def test_a_shared_system_prompt_does_not_gather_conversations():
    candidates = [Candidate()] * 8
    chosen = Counter()
    for _ in range(32):
        at = best(*candidates, tokens=20_100)
        chosen[at] += 1
        candidates[at] = Candidate(matched_tokens=20_000, forks=chosen[at] - 1, conversations=chosen[at])
    assert set(chosen.values()) == {4}


def test_a_very_long_shared_prefix_is_not_copied_for_a_few_questions():
    assert best(Candidate(), Candidate(matched_tokens=800_000, forks=3, conversations=4), tokens=800_100) == 1


def test_the_header_settles_what_the_prefix_cannot():
    shared = Candidate(matched_tokens=20_000, forks=9)
    assert best(shared, shared._replace(familiar=True, conversations=30), tokens=20_100) == 1


def test_the_header_does_not_outweigh_a_longer_prefix():
    assert best(Candidate(familiar=True), Candidate(matched_tokens=50_000), tokens=51_000) == 1


def test_a_fitting_cap_wins_where_the_cache_does_not_decide():
    assert best(Candidate(within_cap=False), Candidate(conversations=40, requests=20), tokens=300) == 1
    assert best(Candidate(within_cap=False, matched_tokens=64), Candidate(), tokens=300) == 1
    assert best(Candidate(within_cap=False, familiar=True), Candidate(), tokens=300_000) == 1


def test_the_cache_or_a_long_queue_outweighs_the_cap():
    assert best(Candidate(), Candidate(within_cap=False, matched_tokens=250, familiar=True), tokens=600) == 1
    assert best(Candidate(backlog_tokens=900_000), Candidate(within_cap=False), tokens=300_000) == 1


def test_a_scheduler_that_has_just_joined_does_not_get_everything():
    old = Candidate(conversations=5000, requests=20)
    assert best(old, Candidate(requests=20), tokens=500) == 1
    assert best(old, Candidate(requests=60), tokens=500) == 0
