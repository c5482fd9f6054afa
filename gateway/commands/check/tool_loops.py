"""A tool loop on each API: the model calls a tool, gets its result, and uses it. Both turns are streamed."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gateway.commands.check.deployment import Deployment, user
from gateway.commands.check.results import Failed, Finding
from gateway.errors import excerpt
from gateway.json_types import JsonObject

QUESTION = "What is the weather in Paris?"
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = "17 degrees and foggy"

_CHECK_THE_TEMPLATE = (
    "use a model that is trained to call tools, with a chat template that shows them; see --chat-template "
    "and --tool-call-parser, and what the gateway says of tool calls at start-up"
)


class Turn(NamedTuple):
    text: str
    calls: list[tuple[str, str]]  # each one's name, and its arguments as JSON
    sequel: list[JsonObject]  # the reply and its calls' results, as an agent adds them to the history


def chat_turn(deployment: Deployment, history: list[JsonObject]) -> Turn:
    tools = [{"type": "function", "function": {**TOOL, "parameters": PARAMETERS}}]
    reply = deployment.chat(history, tools=tools)
    calls = reply.message.get("tool_calls", [])
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
    named = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return Turn(reply.text, named, [reply.message, *results])


def responses_turn(deployment: Deployment, history: list[JsonObject]) -> Turn:
    events = deployment.events(
        "/v1/responses",
        input=history,
        tools=[{"type": "function", **TOOL, "parameters": PARAMETERS}],
        temperature=0,
        max_output_tokens=deployment.reply_tokens,
        store=False,
    )
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    calls = [item for item in items if item["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT} for call in calls
    ]
    text = "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"])
    return Turn(text, [(call["name"], call["arguments"]) for call in calls], items + results)


def messages_turn(deployment: Deployment, history: list[JsonObject]) -> Turn:
    blocks: list[JsonObject] = []
    arguments: defaultdict[str, str] = defaultdict(str)
    for event in deployment.events(
        "/v1/messages",
        messages=history,
        tools=[{**TOOL, "input_schema": PARAMETERS}],
        temperature=0,
        max_tokens=deployment.reply_tokens,
    ):
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block, delta = blocks[event["index"]], event["delta"]
            if "partial_json" in delta:
                arguments[block["id"]] += delta["partial_json"]
            for key in delta.keys() & {"text", "thinking", "signature"}:
                block[key] = block.get(key, "") + delta[key]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    for call in calls:
        call["input"] = _parsed(arguments[call["id"]])
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": RESULT} for call in calls]
    return Turn(
        "".join(block.get("text", "") for block in blocks),
        [(call["name"], arguments[call["id"]]) for call in calls],
        [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}],
    )


def tool_loop(take_turn: Callable[[Deployment, list[JsonObject]], Turn], deployment: Deployment) -> Finding:
    first = take_turn(deployment, [user(QUESTION)])
    if not first.calls:
        raise Failed(f"no tool was called; the reply was {excerpt(first.text, 80)}", _CHECK_THE_TEMPLATE)
    name, arguments = first.calls[0]
    if name != TOOL["name"] or "paris" not in str(_parsed(arguments).get("city")).lower():
        raise Failed(f"the call was wrong: {excerpt(f'{name} {arguments}', 120)}", _CHECK_THE_TEMPLATE)
    answer = take_turn(deployment, [user(QUESTION), *first.sequel]).text
    if "17" not in answer:
        raise Failed(
            f"the answer does not use the result, {RESULT!r}: {excerpt(answer, 80)}",
            "see whether the chat template shows tool results: POST the request to its route's /render",
        )
    return Finding("called the tool, and used its result")


def _parsed(arguments: str) -> JsonObject:
    try:
        value = json.loads(arguments)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
