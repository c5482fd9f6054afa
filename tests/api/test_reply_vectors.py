"""Every reply vector, through the official clients, on all three APIs, whole and streamed."""

import json
from itertools import product

import anthropic
import openai
import pytest

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder
from tests.reply.outcome import block, call, parameter
from tests.reply.test_reader import encode, spelt
from tests.reply.vectors import CASES, is_cut_by_the_limit

HI = [{"role": "user", "content": "Hi"}]
QUOTED = block(call(parameter("a", "x")))


def quoting_case():
    """The model quotes a call in its text, and writes a file that quotes one."""
    before, after = block(call(parameter("a", "|"))).split("|")
    return {
        "id": "quoted-marks",
        "thinking": False,
        "tools": [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}],
        "ids": spelt(QUOTED) + encode("v4", before) + spelt(QUOTED) + encode("v4", after),
        "expect": {
            "reasoning": "",
            "content": QUOTED,
            "calls": [{"name": "write", "arguments": {"a": QUOTED}}],
        },
    }


def chat(client, case, limit, stream):
    request = {
        "model": "m",
        "messages": HI,
        "tools": case["tools"],
        "stop": case.get("stop"),
        "max_tokens": limit,
    }
    request["reasoning_effort"] = "high" if case["thinking"] else "none"
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        (choice,) = state.current_completion_snapshot.choices
    else:
        (choice,) = client.chat.completions.create(**request).choices
    calls = [
        (each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or ()
    ]
    assert (choice.finish_reason == "tool_calls") == bool(calls)
    return getattr(choice.message, "reasoning_content", None) or "", choice.message.content or "", calls


def responses(client, case, limit, stream):
    answer = client.responses.create(
        model="m",
        input=HI,
        tools=[{"type": "function", **tool["function"]} for tool in case["tools"]],
        reasoning={"effort": "high" if case["thinking"] else "none"},
        max_output_tokens=limit,
        extra_body={"stop": case.get("stop")},
        stream=stream,
    )
    items = (
        [each.item for each in answer if each.type == "response.output_item.done"]
        if stream
        else answer.output
    )
    texts = (
        "".join(item.content[0].text for item in items if item.type == kind)
        for kind in ("reasoning", "message")
    )
    return *texts, [(item.name, json.loads(item.arguments)) for item in items if item.type == "function_call"]


def messages(client, case, limit, stream):
    functions = [tool["function"] for tool in case["tools"]]
    request = {
        "model": "m",
        "messages": HI,
        "tools": [{"name": each["name"], "input_schema": each["parameters"]} for each in functions],
        "thinking": {"type": "adaptive" if case["thinking"] else "disabled"},
        "stop_sequences": case.get("stop", []),
        "max_tokens": limit,
    }
    if stream:
        with client.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = client.messages.create(**request)
    calls = [(each.name, each.input) for each in message.content if each.type == "tool_use"]
    assert (message.stop_reason == "tool_use") == bool(calls)
    texts = (
        "".join(getattr(each, kind) for each in message.content if each.type == kind)
        for kind in ("thinking", "text")
    )
    return *texts, calls


@pytest.mark.parametrize("dialect", ["v32", "v4", "v41"])
def test_every_api_gives_the_right_reading_of_every_reply(dialect, tmp_path):
    cases = [case | {"ids": encode("v4", case["text"])} for case in CASES if case["dialect"] == dialect]
    turns = list(product([*cases, quoting_case()], (chat, responses, messages), (False, True)))
    script = tmp_path / "replies.jsonl"
    script.write_text("".join(json.dumps({"ids": case["ids"]}) + "\n" for case, _, _ in turns))
    flags = ["--engine", "sim", "--sim-replies", script, "--sim-token-ms", 0.1]
    with (
        serve("--model", v4_folder(dialect), *flags) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as openai_client,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as anthropic_client,
    ):
        for case, api, stream in turns:
            limit = len(case["ids"]) if is_cut_by_the_limit(case) else 1000
            got = api(anthropic_client if api is messages else openai_client, case, limit, stream)
            expected = case["expect"]
            calls = [(each["name"], each["arguments"]) for each in expected["calls"]]
            assert got == (expected["reasoning"], expected["content"], calls), (
                case["id"],
                api.__name__,
                stream,
            )
