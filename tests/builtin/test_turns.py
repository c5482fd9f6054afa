"""Continued turns and the settings for them on a real engine, with random weights steered by biases."""

import httpx
import pytest

from loadtest.prefill.seeded import TINY, save_checkpoint, seeded_v4
from loadtest.servers import serve

HI = [{"role": "user", "content": "Hi"}]
END, DSML = "<｜end▁of▁sentence｜>", "｜DSML｜"


@pytest.fixture(scope="module")
def chat(tmp_path_factory, v4_reference):
    folder = save_checkpoint(seeded_v4(TINY), tmp_path_factory.mktemp("v4"))
    flags = ("--strict-tools", "--thinking-sampling", "temperature=0", "--default-thinking-budget", 4)
    with serve("--model", folder, "--dtype", "float32", "--cache-tokens", 4096, *flags) as server:

        def chat(biases=(), **fields):
            bias = {v4_reference.token_to_id(token): 100 - 30 * rank for rank, token in enumerate(biases)}
            body = {"messages": HI, "max_tokens": 8, "logit_bias": bias, **fields}
            answer = httpx.post(
                f"{server.url}/v1/chat/completions", json=body, timeout=120
            ).raise_for_status()
            record = server.record(answer.headers["x-request-id"])
            return answer.json()["choices"][0]["message"], record.get("repairs", {})

        yield chat


def tools(**schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()
    ]


def test_model_that_would_end_at_once_is_made_to_answer(chat):
    message, repairs = chat([END, "yes"])
    assert (message["content"], repairs) == ("yes", {"empty_turn": 1})


def test_default_budget_closes_reasoning_under_a_grammar_too(chat):
    reply_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    message, repairs = chat(["yes"], response_format=reply_format)
    assert (message["reasoning_content"], message["content"]) == ("yes" * 4, "7")
    assert repairs == {"thinking_budget": 1}


def test_thinking_sampling_replaces_the_clients_only_while_thinking(chat):
    def samples(**fields):
        return {str(chat(temperature=2, seed=seed, **fields)[0]) for seed in range(3)}

    assert (len(samples()), len(samples(reasoning_effort="none"))) == (1, 3)


@pytest.mark.parametrize(
    ("schema", "repairs"),
    [
        ({"type": "object"}, {}),
        ({"type": "array"}, {}),
        ({"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}, {"grammar_refused": 1}),
    ],
    ids=["sound", "not an object", "does not compile"],
)
def test_strict_tools_keep_a_stray_mark_out_whatever_the_schema(chat, schema, repairs):
    message, made = chat([DSML, "yes"], tools=tools(write=schema), reasoning_effort="none")
    assert (message["content"], made) == ("yes" * 8, repairs)
