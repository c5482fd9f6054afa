"""A prompt's logprobs equal transformers' own, however the prompt is cached, chunked and preempted."""

import pytest
import torch

from scheduler_bridge.engines.builtin import batcher
from tests.builtin.harness import assert_greedy, prompt, running, start


def assert_scored(model, ids, first, reply):
    with torch.no_grad():
        logits = model(torch.tensor([ids], device=model.device), use_cache=False).logits[0]
    expected = logits[first - 1 : -1].log_softmax(1).cpu()
    scores = reply.outputs[0].prompt_logprobs
    chosen = expected[range(len(expected)), ids[first:]]
    assert [each.chosen for each in scores] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert [each.top[0][1] for each in scores] == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    assert [dict(each.requested)[7] for each in scores] == pytest.approx(expected[:, 7].tolist(), abs=1e-3)
    assert not any(output.prompt_logprobs for output in reply.outputs[1:])


def scoring(ids, first, max_tokens=0, **fields):
    return start(ids, max_tokens, prompt_logprobs_from=first, top_logprobs=2, logprob_ids=(7,), **fields)


@pytest.mark.parametrize("family", ["llama", "v4"])
def test_prompt_logprobs_are_transformers_own_cold_and_cached(request, family):
    model, folder = request.getfixturevalue(family), request.getfixturevalue(f"{family}_folder")
    ids = prompt(600)
    with running(folder, chunked_prefill_size=300) as client:
        cached = {}
        for first in (1, 2, 256, 257, 513, 599):
            [reply] = client.run(scoring(ids, first, max_tokens=first % 3))
            assert_scored(model, ids, first, reply)
            assert (len(reply.ids), reply.finish) == (first % 3, "length")
            cached[first] = reply.cached_tokens
    assert all(count < first for first, count in cached.items())
    assert cached[599] >= 512


def test_a_step_holds_few_logits_however_many_prompts_are_scored(llama, llama_folder, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_SCORED_ROWS", 16)
    prompts, rows = [prompt(90, seed) for seed in range(4)], []
    with running(llama_folder) as client:
        step = client.engine._model.step

        def counted(chunks):
            rows.append(len((result := step(chunks)).logits))
            return result

        monkeypatch.setattr(client.engine._model, "step", counted)
        plain, *replies = client.run(start(prompts[0]), *(scoring(ids, 5, 3) for ids in prompts[1:]))
    assert 16 < max(rows) <= 16 + len(prompts)
    assert_greedy(llama, prompts[0], plain.ids)
    for ids, reply in zip(prompts[1:], replies, strict=True):
        assert_scored(llama, ids, 5, reply)
        assert_greedy(llama, ids, reply.ids)


def test_a_prompt_that_is_preempted_halfway_is_scored_once(llama, llama_folder, monkeypatch):
    ids, urgent = prompt(200), start(prompt(200, seed=1), priority=1)
    with running(llama_folder, chunked_prefill_size=40, cache_tokens=256, context_length=256) as client:
        step = client.engine._model.step

        def interrupted(chunks):
            if chunks[0].start == 80 and not client.engine._batcher.preemptions:
                client.put(urgent)
            return step(chunks)

        monkeypatch.setattr(client.engine._model, "step", interrupted)
        [reply] = client.run(scoring(ids, 1))
        assert client.engine._batcher.preemptions == 1
    assert_scored(llama, ids, 1, reply)
