"""The loop's promises, for an ordinary model and for V4 alike."""

import random
from types import SimpleNamespace

import pytest

from scheduler_bridge.engines.interface import Cancel
from tests.builtin.harness import VOCAB_SIZE, assert_greedy, prompt, running, start


@pytest.fixture(params=["llama", "v4"])
def case(request):
    name = request.param
    model, folder = request.getfixturevalue(name), request.getfixturevalue(f"{name}_folder")
    return SimpleNamespace(model=model, folder=folder, page={"llama": 16, "v4": 128}[name])


def test_replies_that_share_steps_and_chunks_equal_transformers(case):
    prompts = [prompt(length, length) for length in (1, 150, 37, 260)]
    with running(case.folder, chunked_prefill_size=100) as client:
        replies = client.run(*(start(ids, 10) for ids in prompts))
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(case.model, ids, reply.ids)
        assert (len(reply.ids), reply.finish) == (10, "length")
    assert set.intersection(*(set(reply.steps) for reply in replies))


def test_a_next_turn_reuses_the_last_prompt_and_its_reply(case):
    first = prompt(2 * case.page - 5)
    with running(case.folder) as client:
        second = first + client.generate(first, 8).ids + prompt(20, 1)
        reply = client.generate(second)
    assert reply.cached_tokens == 2 * case.page
    assert [output.cached_tokens for output in reply.outputs[1:]] == [None] * 7
    assert_greedy(case.model, second, reply.ids)


def test_a_shared_system_prompt_is_reused_by_the_third_conversation_at_the_latest(case):
    prompts = [prompt(case.page + 3) + prompt(2 * case.page, seed) for seed in (1, 2, 3)]
    with running(case.folder) as client:
        replies = [client.generate(ids, 3) for ids in prompts]
    assert replies[2].cached_tokens == case.page
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(case.model, ids, reply.ids)


def test_prefixes_are_shared_only_under_one_salt_and_until_a_flush(case):
    ids = prompt(2 * case.page)
    with running(case.folder) as client:
        cached = [
            client.generate(ids, 1, cache_salt=salt).cached_tokens for salt in (None, "None", "", "", None)
        ]
        assert cached == [0, 0, 0, case.page, case.page]
        assert client.flush()
        assert client.generate(ids, 1).cached_tokens == 0


def test_requests_that_outgrow_the_cache_are_preempted_and_end_unchanged(case):
    prompts = [prompt(case.page - 2, seed) for seed in range(3)]
    with running(case.folder, cache_tokens=5 * case.page) as client:
        replies = client.run(*(start(ids, 8) for ids in prompts))
        stats = client.channel.stats
    assert stats.preemptions > 0
    assert (stats.cache_used_tokens, stats.cache_capacity_tokens) == (0, 5 * case.page)
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(case.model, ids, reply.ids)
        assert (len(reply.ids), reply.cached_tokens) == (8, 0)


def test_a_cancelled_request_frees_its_slot_and_its_pages(case):
    with running(case.folder, max_running_requests=1) as client:
        client.put(endless := start(prompt(9), 2000), waiting := start(prompt(9, 1), 2000))
        client.wait(endless, tokens=2)
        client.put(Cancel(waiting.request.id), Cancel(endless.request.id), Cancel("unknown"))
        assert_greedy(case.model, prompt(30, 2), client.generate(prompt(30, 2)).ids)
        assert client.wait(endless, tokens=0).finish is None
        assert client.wait(waiting, tokens=0).ids == []
        assert client.channel.stats.cache_used_tokens == 0


def test_random_traffic_through_a_small_cache_stays_exact(case):
    rng, stems = random.Random(0), [prompt(3 * case.page, seed) for seed in range(2)]
    prompts = [
        rng.choice(stems)[: rng.randrange(3 * case.page)] + prompt(rng.randint(1, 9), n) for n in range(16)
    ]
    settings = {
        "cache_tokens": 7 * case.page,
        "max_running_requests": 3,
        "chunked_prefill_size": case.page + 7,
    }
    with running(case.folder, **settings) as client:
        commands = [start(ids, rng.randint(1, 9), priority=rng.randrange(3)) for ids in prompts]
        for at, command in enumerate(commands):
            client.put(command)
            client.wait(commands[max(at - 3, 0)], tokens=1)
            if at == 8:
                client.flush()
        replies = [client.wait(command) for command in commands]
        assert client.channel.stats.cache_used_tokens == 0
    assert any(reply.cached_tokens for reply in replies)
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(case.model, ids, reply.ids)


def test_a_higher_priority_goes_first_and_displaces_a_running_request(llama, llama_folder):
    with running(llama_folder, max_running_requests=1) as client:
        late, early = client.run(start(prompt(5)), start(prompt(5, 1), priority=1))
        assert early.steps[-1] < late.steps[0]
        client.put(low := start(prompt(5), 600))
        client.wait(low, tokens=1)
        high = client.generate(prompt(5, 2), priority=5)
        assert high.steps[-1] < client.wait(low).steps[-1]
        assert client.channel.stats.preemptions == 1
    assert_greedy(llama, prompt(5), client.wait(low).ids)


def test_a_reply_may_fill_the_whole_cache_and_ends_at_the_context(llama_folder):
    with running(llama_folder, cache_tokens=64) as client:
        assert (client.engine.info.context_length, client.engine.info.max_prompt_tokens) == (64, 63)
        replies = client.run(start(prompt(60), 100), start(prompt(63, 1), 100))
    assert [(len(reply.ids), reply.finish) for reply in replies] == [(4, "length"), (1, "length")]


@pytest.mark.parametrize(
    ("ids", "fields"),
    [
        ([], {}),
        ([VOCAB_SIZE], {}),
        ([5] * 2048, {}),
        ([5], {"max_tokens": -1}),
        ([5], {"logit_bias": {VOCAB_SIZE: 1.0}}),
        ([5], {"logit_bias": {7: float("nan")}}),
        ([5], {"top_logprobs": 1, "logprob_ids": (-1,)}),
        ([5], {"temperature": 1, "seed": -1}),
        ([5], {"min_tokens": 2, "stop_ids": tuple(range(VOCAB_SIZE + 1))}),
    ],
)
def test_a_bad_request_ends_with_an_error_and_its_neighbour_goes_on(client, llama, ids, fields):
    bad, good = client.run(start(ids, **fields), start(prompt(9)))
    assert (bad.finish, bad.ids) == ("error", [])
    assert 0 < len(bad.error) < 200
    assert_greedy(llama, prompt(9), good.ids)
