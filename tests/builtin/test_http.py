"""A tiny V4 checkpoint behind a real gateway and scheduler."""

import json

import httpx
import jsonschema
import pytest

from loadtest.prefill.seeded import TINY, save_checkpoint, seeded_v4
from loadtest.servers import serve, wait_until
from tests.builtin.harness import DEVICE, assert_greedy, prompt

STEPS = "forebay_prefill_steps_total"


@pytest.fixture(scope="module")
def model():
    return seeded_v4(TINY)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = save_checkpoint(model, tmp_path_factory.mktemp("v4"))
    flags = ("--dtype", "float32", "--chunked-prefill-size", 128, "--cuda-graph-prefill-max-context", 256)
    with serve("--model", folder, "--cache-tokens", 4096, *flags) as server:
        yield server


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=120).raise_for_status().json()


def generate(server, ids, **sampling):
    sampling = {"max_new_tokens": 6, "temperature": 0} | sampling
    return post(server, "/generate", input_ids=ids, sampling_params=sampling)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs float32 eagerly")
def test_the_operator_sees_the_cap_and_which_steps_passed_it(server):
    info = httpx.get(f"{server.url}/server_info")
    assert info.json()["cuda_graph_prefill_max_context"] == 256
    assert "capture_memory_bytes" in info.text
    assert "requests that fit at once: 1 of 4,096 tokens" in server.log()
    generate(server, prompt(300, 9))
    wait_until(lambda: [server.metric(STEPS, mode=mode) for mode in ("graph", "eager")] == [2, 1])


def test_requests_beyond_the_engines_batch_wait_in_the_fair_queue(server):
    (scheduler,) = httpx.get(f"{server.url}/server_info").json()["schedulers"]
    assert scheduler["max_running_requests"] == 32


def test_greedy_replies_equal_transformers_in_a_batch_and_from_a_reused_prefix(server, model):
    prompts = [prompt(290), prompt(20, 1)]
    replies = generate(server, prompts)
    prompts.append(prompts[0] + replies[0]["output_ids"] + prompt(9, 2))
    replies.append(generate(server, prompts[2]))
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, ids, reply["output_ids"])
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0, 256]


def test_a_chat_reply_thinks_within_its_budget_and_then_keeps_to_its_schema(server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    reply = post(
        server,
        "/v1/chat/completions",
        model="tiny",
        messages=[{"role": "user", "content": "Is it?"}],
        chat_template_kwargs={"thinking": True},
        thinking_budget=4,
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        max_tokens=200,
        seed=0,
    )
    choice = reply["choices"][0]
    assert choice["finish_reason"] == "stop" and choice["message"]["reasoning_content"]
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)
