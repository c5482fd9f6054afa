import numpy as np
import pytest
import torch

from scheduler_bridge.engines.builtin.sampling import Sampler
from scheduler_bridge.protocol import ID_DTYPE, Sampling
from tests.builtin.harness import EOS, prompt, start

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = torch.tensor(SHARES, dtype=torch.float32).log()


def sampler(ids=(), resumed=0, **fields):
    return Sampler(Sampling(1, **fields), np.array(ids, ID_DTYPE), resumed, len(SHARES), torch.device("cpu"))


@pytest.mark.parametrize("seed", [None, 2**63 - 1])
@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 2}, SHARES * [0, 1, 0, 1, 0]),
        ({"top_k": 10**6}, SHARES),
        ({"top_p": 0.75}, SHARES * [0, 1, 0, 1, 1]),
        ({"top_p": 1e-9}, SHARES * [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, SHARES * [0, 1, 0, 1, 0]),
        ({"min_p": 0.2}, SHARES * [1, 1, 0, 1, 1]),
        ({"min_p": 1.0}, SHARES * [0, 1, 0, 0, 0]),
        ({"logit_bias": {2: float(np.log(10)), 1: -100}}, SHARES * [1, 0, 10, 1, 1]),
    ],
)
def test_draws_follow_the_distribution_that_was_asked_for(fields, weights, seed):
    torch.manual_seed(0)
    each = sampler(seed=seed, **fields)
    draws = [int(each.scores(LOGITS, None, position).argmax()) for position in range(1200)]
    shares = np.bincount(draws, minlength=len(SHARES)) / len(draws)
    assert shares == pytest.approx(weights / weights.sum(), abs=0.045)
    assert not shares[weights == 0].any()


def test_frequency_and_presence_penalties_count_generated_and_resumed_ids_only():
    each = sampler([0, 1, 1], resumed=2, temperature=0, frequency_penalty=0.5, presence_penalty=0.25)
    each.take(3)
    assert each.scores(torch.zeros(5), None, 0).tolist() == [0, -1.25, 0, -0.75, 0]


def test_the_repetition_penalty_counts_the_prompt_too():
    each = sampler([0, 1], temperature=0, repetition_penalty=2)
    each.take(2)
    assert each.scores(torch.tensor([4.0, -4, 4, 4, -4]), None, 0).tolist() == [2, -8, 2, 4, -4]


def test_extreme_but_valid_settings_still_give_a_reply(client):
    assert client.generate(prompt(9), temperature=1e-6, repetition_penalty=1e-40).finish == "length"


def test_a_seeded_reply_is_the_same_alone_in_a_batch_and_resumed_at_any_point(client):
    fields = {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 1.0, "repetition_penalty": 1.3}
    ids = prompt(20)
    whole = client.generate(ids, 24, seed=7, **fields).ids
    other, *rests = client.run(
        start(ids, 24, seed=8, **fields),
        *(start(ids + whole[:cut], 24 - cut, seed=7, resumed=cut, **fields) for cut in range(24)),
    )
    assert [rest.ids for rest in rests] == [whole[cut:] for cut in range(24)]
    assert other.ids != whole


def test_a_stop_id_ends_the_reply_and_is_included(client):
    whole = client.generate(prompt(9)).ids
    reply = client.generate(prompt(9), stop_ids=(whole[3],))
    assert (reply.ids, reply.finish) == (whole[: whole.index(whole[3]) + 1], "stop")


def test_end_of_sequence_waits_for_min_tokens_and_can_be_ignored(client):
    eager_to_end = {"logit_bias": {EOS: 100}}
    reply = client.generate(prompt(9), min_tokens=3, ignore_eos=False, **eager_to_end)
    assert (reply.ids.index(EOS), len(reply.ids), reply.finish) == (3, 4, "stop")
    assert client.generate(prompt(9), 3, **eager_to_end).ids == [EOS] * 3


def test_logprobs_come_from_the_raw_logits(client, llama):
    ids = prompt(9)
    reply = client.generate(ids, 3, top_logprobs=2, logprob_ids=(9, 4), logit_bias={17: 100}, temperature=0.5)
    expected = llama(torch.tensor([ids + reply.ids])).logits[0, 8:-1].log_softmax(1)
    assert reply.ids == [17] * 3
    for got, row in zip(reply.logprobs, expected, strict=True):
        assert got.chosen == pytest.approx(float(row[17]), abs=1e-4)
        for pairs, wanted in ((got.top, row.topk(2).indices.tolist()), (got.requested, [9, 4])):
            assert pairs == [(each, pytest.approx(float(row[each]), abs=1e-4)) for each in wanted]
    assert client.generate(ids, 1).logprobs == []
    assert client.generate(ids, 1, top_logprobs=0).logprobs[0].top == []
