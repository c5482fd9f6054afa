"""Our prompts against DeepSeek's own `deepseek-recipe`, which has V4 and V4.1.

The conversations keep clear of the known differences, each of which has a test of its own below.
"""

import json
import random

import deepseek_recipe as recipe
import pytest

from tests.prompt import conversations as make
from tests.prompt.support import CHAT, MESSAGES, RESPONSES, render

REQUESTS = {
    CHAT: recipe.ChatCompletionRequest,
    MESSAGES: recipe.MessagesRequest,
    RESPONSES: recipe.ResponsesRequest,
}
MODELS = {
    "v4": (recipe.ModelVersion.DeepseekV4Pro, recipe.DeepseekV4Encoding),
    "v41": (recipe.ModelVersion.DeepseekV41Flash, recipe.DeepseekV41Encoding),
}


def reference(dialect, path, body):
    version, encoding = MODELS[dialect]
    options = recipe.ConversionOptions().with_model_alias("default", version)
    conversation = REQUESTS[path](json.dumps(body).encode()).convert(options).conversation
    return encoding().render_conversation(conversation).prompt


def orderly_body(rng, dialect, path):
    body = make.fields(rng, path)
    loadable = make.NAMES[:2] if "tools" in body else []
    roles = ["user"]
    if path == RESPONSES:
        roles.append("developer")
    if path == MESSAGES or dialect == "v41":
        roles.append("system")
    history = [item for _ in range(rng.randrange(3)) for item in make.said(rng, path, "system")]
    history += make.said(rng, path, "user")
    for turn in range(rng.randrange(5)):
        ids = [f"call_{turn}_{index}" for index in range(rng.randrange(4))]
        history += make.assistant(rng, path, ids)
        history += make.results(rng, path, ids, loadable) if ids else make.said(rng, path, "user")
        if rng.random() < 0.4:
            history += make.said(rng, path, rng.choice(roles))
    return body | {"input" if path == RESPONSES else "messages": history}


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("dialect", MODELS)
def test_random_conversations_render_as_the_reference_does(dialect, path):
    for seed in range(300):
        body = orderly_body(random.Random(seed), dialect, path)
        assert render(dialect, path, body).text() == reference(dialect, path, body), f"seed {seed}"


def chat(*messages, **fields):
    return {"model": "default", "messages": [{"role": "user", "content": "Go"}, *messages], **fields}


def loop(arguments, ids=("a",)):
    calls = [
        {"id": id, "type": "function", "function": {"name": f"f_{id}", "arguments": arguments}} for id in ids
    ]
    return [
        {"role": "assistant", "content": "", "reasoning_content": "r", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": id} for id in ids),
    ]


TOOLS = [{"type": "function", "function": {"name": "f_a"}}]
DIFFERENCES = {
    "a late system message stays in place": (
        chat({"role": "system", "content": "S"}),
        "Go\n\n<system-reminder>\nS",
    ),
    "calls keep their order": (
        chat(*loop("{}", ("b", "a"))),
        "<tool_result>b</tool_result>\n\n<tool_result>a",
    ),
    "floats have Python's spelling": (chat(*loop('{"x": 1e-7}')), ">1e-07<"),
    "`reasoning` is replayed": (
        chat(
            {"role": "assistant", "content": "A", "reasoning": "R"},
            {"role": "user", "content": "B"},
            tools=TOOLS,
        ),
        "<think>R</think>A",
    ),
    "developer messages are read on Chat": (chat({"role": "developer", "content": "D"}), "Go\n\nD"),
    "a result of no call is rendered": (
        chat({"role": "tool", "tool_call_id": "x", "content": "T"}),
        "<tool_result>T",
    ),
    "a call can be required with thinking on": (
        chat(tools=TOOLS, tool_choice="required"),
        "<｜Assistant｜><think>",
    ),
    "a JSON reply needs no word 'json'": (chat(response_format={"type": "json_object"}), "JSON object ONLY"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_known_difference_from_the_reference(difference):
    body, ours = DIFFERENCES[difference]
    assert ours in render("v4", CHAT, body).text()
    try:
        theirs = reference("v4", CHAT, body)
    except (recipe.ConversionError, ValueError):
        theirs = ""
    assert ours not in theirs


def test_deferred_tool_is_listed_once_where_the_reference_repeats_it():
    tools = [
        {"name": name, "input_schema": {"type": "object"}, "defer_loading": name == "b"} for name in "ab"
    ]
    messages = [{"role": "user", "content": "Go"}]
    for id in "12":
        result = {
            "type": "tool_result",
            "tool_use_id": id,
            "content": [{"type": "tool_reference", "tool_name": "b"}],
        }
        messages.append(
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "a", "input": {}}]}
        )
        messages.append({"role": "user", "content": [result]})
    body = {
        "model": "default",
        "max_tokens": 9,
        "thinking": {"type": "disabled"},
        "tools": tools,
        "messages": messages,
    }
    assert render("v41", MESSAGES, body).text().count('{"name": "b"') == 1
    assert reference("v41", MESSAGES, body).count('{"name": "b"') == 2
