"""Budgets and constraints with DeepSeek's markers and thinking on."""

import json

import jsonschema
import pytest

from tests.conformance.deployment import WITH_A_MODEL, assert_a_death_is_noticed, deploy, prompt
from tests.conformance.models import babbler
from tests.conformance.schemas import WEATHER, reply_format, tools, valid_calls

EOS = 1


@pytest.fixture(scope="module", params=WITH_A_MODEL)
def deepseek(request):
    with deploy(request.param, babbler(), "--dialect", "v4", needs="reasoning") as deployment:
        yield deployment


def thinking(budget):
    return {"extra_body": {"thinking": {"type": "enabled"}, "thinking_budget": budget}}


def test_the_engine_declares_budgets_and_constraints(deepseek):
    assert {"constraints", "thinking_budget"} <= set(deepseek.report()["capabilities"])


def test_a_budget_closes_the_reasoning_and_the_answer_follows(deepseek):
    unbounded = deepseek.chat("Hi", max_tokens=12, **thinking(None)).choices[0].message
    assert not unbounded.content
    bounded = deepseek.chat("Hi", max_tokens=12, **thinking(5))
    message = bounded.choices[0].message
    assert message.content
    assert message.reasoning_content and unbounded.reasoning_content.startswith(message.reasoning_content)
    assert bounded.usage.completion_tokens_details.reasoning_tokens == 5 + 1  # with the closing marker


def test_sglang_keeps_an_ordinary_reply_from_ending_inside_its_reasoning(deepseek):
    if deepseek.engine != "sglang":
        pytest.skip("strict thinking is SGLang's")
    # The gateway would continue an empty turn, which shows in the log as a repair.
    reply = deepseek.openai.chat.completions.with_raw_response.create(
        model="any",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=4,
        logit_bias={str(EOS): 100},
        **thinking(None),
    )
    assert reply.parse().choices[0].finish_reason == "length"
    assert not deepseek.gateway.record(reply.headers["x-request-id"]).get("repairs")


@pytest.mark.parametrize("mode", [thinking(4), {"extra_body": {"thinking": {"type": "disabled"}}}])
def test_a_schema_binds_the_answer_and_not_the_reasoning(deepseek, mode):
    message = deepseek.chat("Hi", response_format=reply_format(WEATHER), **mode).choices[0].message
    jsonschema.validate(json.loads(message.content), WEATHER)
    reasoning = getattr(message, "reasoning_content", None) or ""
    assert bool(reasoning) == ("thinking_budget" in mode["extra_body"])
    assert "{" not in reasoning


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_follows_the_reasoning(deepseek, tool_choice):
    fields = {"tools": tools(), "tool_choice": tool_choice, "parallel_tool_calls": False, "max_tokens": 400}
    reply = deepseek.chat("Hi", **fields, **thinking(4))
    assert reply.choices[0].message.reasoning_content
    [name] = valid_calls(reply)
    assert tool_choice == "required" or name == "weather"


def test_a_strict_tool_that_the_model_chooses_gets_valid_arguments(deepseek):
    tokens = deepseek.http.post("/tokenize", json={"prompt": ["<", "｜DSML｜"], "add_special_tokens": False})
    # The biases make the babbler open a call, which nothing forces it to.
    bias = {str(ids[0]): bias for ids, bias in zip(tokens.json()["tokens"], (30, 60), strict=True)}
    fields = {"tools": tools(strict=True), "parallel_tool_calls": False, "max_tokens": 400}
    reply = deepseek.chat("Hi", logit_bias=bias, **fields, **thinking(0))
    assert len(valid_calls(reply)) == 1


# Last, because it ends the deployment.
def test_the_engines_death_ends_its_streams_and_the_scheduler(deepseek):
    [victim] = deepseek.rank_processes()
    with deepseek.long_stream(prompt(8, "death")) as stream:
        assert_a_death_is_noticed(deepseek, victim, [stream])
