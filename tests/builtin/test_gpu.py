"""What only a GPU shows. With one, the rest of this folder runs on it too."""

import json

import pytest
import torch

from scheduler_bridge.engines.builtin.v4 import choose_backend
from scheduler_bridge.protocol import Constraint
from tests.builtin.harness import (
    TOKENIZER,
    assert_greedy,
    needs_gpu,
    prompt,
    running,
    save,
    start,
    tiny_model,
)
from tests.builtin.v4.rig import Rig, oracle_logits

pytestmark = [pytest.mark.gpu, needs_gpu]

STEPS = [
    [(0, 2, 0, 127), (1, 0, 0, 3), (2, 1, 0, 126)],
    [(2, 1, 126, 129), (0, 2, 127, 128), (1, 0, 3, 4)],
    [(1, 0, 4, 200), (0, 2, 128, 129), (1, 1, 0, 50)],
    [(0, 2, 129, 150)],
]


@pytest.mark.parametrize("tiled", [False, True])
@torch.inference_mode()
def test_a_replayed_graph_equals_the_uncaptured_step_and_stays_near_transformers(v4, tiled):
    expected, backend = oracle_logits(v4), choose_backend(v4.config, v4.device)
    captured, plain = (
        Rig(v4, expected, backend, tiled, dtype=torch.bfloat16, capture=on) for on in (True, False)
    )
    for spans in STEPS:
        logits = captured.logits(*spans)
        assert torch.equal(logits, plain.logits(*spans))
        wanted = torch.cat([expected[sequence, a:b] for sequence, _, a, b in spans])
        # bfloat16 flips some top-k choices, which moves a few rows far.
        assert ((logits - wanted).norm(dim=1) / wanted.norm(dim=1)).median() < 0.15
    assert captured.modes == ["graph"] * len(STEPS)


def test_v4_serves_from_graphs_with_a_cache_sized_from_free_memory(v4_folder):
    settings = {"chunked_prefill_size": 256, "cuda_graph_prefill_max_context": 512}
    with running(v4_folder, dtype="auto", cache_tokens=None, **settings) as client:
        info = client.engine.info
        first = client.generate(prompt(700), 20)
        stats = client.channel.stats
        again = client.generate(prompt(700), 20)
    assert (info.context_length, info.graph_max_context, info.details["dtype"]) == (2**20, 512, "bfloat16")
    assert info.details["capture_memory_bytes"] > 2**20
    assert (stats.graph_prefill_steps, stats.eager_prefill_steps) == (2, 1)
    assert (first.finish, again.finish, again.cached_tokens) == ("length", "length", 640)


def test_v4_in_float32_equals_transformers(v4, v4_folder):
    prompts = [prompt(300), prompt(40, 1)]
    with running(v4_folder, chunked_prefill_size=200) as client:
        replies = client.run(*(start(ids) for ids in prompts))
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(v4, ids, reply.ids)


@pytest.mark.parametrize("dtype", ["float32", "auto", "float16"])
def test_another_architecture_serves_batches_and_constraints(dtype, tmp_path):
    model, prompts = tiny_model("qwen3", head_dim=16), [prompt(70), prompt(45, 1), prompt(3, 2)]
    constraint = Constraint("json_schema", '{"enum": ["yes", "no"]}')
    with running(save(model, tmp_path), dtype=dtype, cache_tokens=None, chunked_prefill_size=32) as client:
        assert client.engine.info.details["device"] == "cuda"
        answer, *replies = client.run(
            start(prompt(5), 50, constraint=constraint, temperature=1, top_p=0.9, seed=3, presence_penalty=1),
            *(start(ids, top_logprobs=0) for ids in prompts),
        )
    assert json.loads(TOKENIZER.decode(answer.ids)) in ("yes", "no")
    for ids, reply in zip(prompts, replies, strict=True):
        logprobs = model(torch.tensor([ids + reply.ids])).logits[0, len(ids) - 1 : -1].log_softmax(1)
        tolerance = 1e-3 if dtype == "float32" else 0.2
        assert [each.chosen for each in reply.logprobs] == pytest.approx(
            logprobs.max(1).values.tolist(), abs=tolerance
        )
