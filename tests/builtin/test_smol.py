"""A real model, against transformers' own `generate`."""

import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scheduler_bridge.protocol import Constraint
from tests.builtin.harness import SMOL, running, start

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers, with a docstring.",
    "Hi",
]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def chat(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.encode(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )


@pytest.fixture(scope="module")
def cases(tokenizer):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompts = [chat(tokenizer, question) for question in QUESTIONS]
    replies = [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=NEW_TOKENS) for ids in prompts
    ]
    return [(ids, reply[0, len(ids) :].tolist()) for ids, reply in zip(prompts, replies, strict=True)]


@pytest.fixture(scope="module")
def smol():
    with running(SMOL) as client:
        yield client


def test_a_greedy_reply_equals_transformers_alone_and_from_a_reused_prefix(smol, cases):
    ids, expected = cases[0]
    first, again = (smol.generate(ids, NEW_TOKENS, ignore_eos=False) for _ in range(2))
    assert first.ids == again.ids == expected
    assert (first.finish, first.cached_tokens, again.cached_tokens) == ("stop", 0, 32)


def test_greedy_replies_equal_transformers_in_a_batch(smol, cases):
    smol.flush()
    replies = smol.run(*(start(ids, NEW_TOKENS, ignore_eos=False) for ids, _ in cases))
    assert [reply.ids for reply in replies] == [expected for _, expected in cases]
    assert len({reply.steps[0] for reply in replies}) == 1


def test_greedy_replies_equal_transformers_in_chunks(cases):
    with running(SMOL, chunked_prefill_size=13) as client:
        replies = client.run(*(start(ids, NEW_TOKENS, ignore_eos=False) for ids, _ in cases))
    assert [reply.ids for reply in replies] == [expected for _, expected in cases]


def test_sampled_replies_validate_against_their_schema(smol, tokenizer):
    properties = {"city": {"type": "string", "maxLength": 20}, "size": {"enum": ["small", "large"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    fields = {"constraint": Constraint("json_schema", json.dumps(schema)), "temperature": 0.7}
    ids = chat(tokenizer, "Name a city, in JSON.")
    for reply in smol.run(*(start(ids, 80, seed=seed, **fields) for seed in range(3))):
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(tokenizer.decode(reply.ids[:-1])), schema)
