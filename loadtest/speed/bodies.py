"""The benchmark's requests: the agent workload in each API's form, as its agent sends it."""

import json
import random
from collections.abc import Iterator

from loadtest.workload import MODEL, Corpus, Json, agent_body, next_turn

ONE_TOKEN = {"max_tokens": 1}
NO_THINKING = {"chat_template_kwargs": {"thinking": False}}
TINY = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": True, **ONE_TOKEN}


def agent(tokens: int, seed: int) -> Json:
    """At 950,000 tokens this is `agent_body` as it stands. Two seeds share no message."""
    share = tokens / 950_000
    return agent_body(round(3_700_000 * share), round(990 * share), seed) | ONE_TOKEN


def growing(tokens: int, turns: int, seed: int) -> Iterator[Json]:
    body = agent(tokens, seed)
    for turn in range(turns):
        yield body
        body = next_turn(body, seed=1000 * seed + turn)


def task(tokens: int, seed: int) -> Iterator[Json]:
    """Every request of one conversation, from its first turn until it has `tokens`."""
    last = agent(tokens, seed)
    for end in range(2, len(last["messages"]) + 1, 2):
        yield last | {"messages": last["messages"][:end]}


def first_turns(count: int) -> Iterator[Json]:
    """Conversations that begin with the same 20k tokens of system prompt and tools."""
    body, corpus = agent(0, seed=0), Corpus(1)
    system = {"role": "system", "content": corpus.take(64_000)}
    for _ in range(count):
        yield body | {"messages": [system, {"role": "user", "content": corpus.take(600)}]}


def token_ids(count: int, seed: int) -> Json:
    """For `/v1/completions`."""
    prompt = random.Random(seed).choices(range(3, 128_000), k=count)
    return {"model": MODEL, "prompt": prompt, "stream": True, **ONE_TOKEN}


def with_tools(max_tokens: int) -> Json:
    """A short request whose reply goes through the tool-call parser."""
    function = {"name": "write", "description": "Write a file.", "parameters": {"type": "object"}}
    tool = {"type": "function", "function": function}
    return TINY | NO_THINKING | {"tools": [tool], "max_tokens": max_tokens}


def as_messages(chat: Json) -> Json:
    """As Claude Code: other fields after the history, and `cache_control` on the last block alone."""
    system, *history = chat["messages"]
    messages: list[Json] = []
    for message in history:
        if message["role"] == "assistant":
            (call,) = message["tool_calls"]
            use = {
                "id": call["id"],
                "name": call["function"]["name"],
                "input": json.loads(call["function"]["arguments"]),
            }
            blocks = [
                {"type": "thinking", "thinking": message["reasoning_content"], "signature": "s"},
                {"type": "text", "text": message["content"]},
                {"type": "tool_use", **use},
            ]
        elif message["role"] == "tool":
            blocks = [
                {"tool_use_id": message["tool_call_id"], "type": "tool_result", "content": message["content"]}
            ]
        else:
            blocks = [{"type": "text", "text": message["content"]}]
        messages.append(
            {"role": "assistant" if message["role"] == "assistant" else "user", "content": blocks}
        )
    blocks[-1]["cache_control"] = {"type": "ephemeral"}
    billing = f"x-anthropic-billing-header: cch={len(messages)};"
    functions = [tool["function"] for tool in chat["tools"]]
    return {
        "model": MODEL,
        "messages": messages,
        "system": [{"type": "text", "text": text} for text in (billing, system["content"])],
        "tools": [
            {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
            for each in functions
        ],
        "max_tokens": 1,
        "thinking": {"type": "adaptive"},
        "stream": True,
    }


def as_responses(chat: Json) -> Json:
    """As Codex: instructions before the history, and metadata that changes after it."""
    system, *history = chat["messages"]
    items: list[Json] = []
    for message in history:
        if message["role"] == "assistant":
            (call,) = message["tool_calls"]
            thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
            items += [
                {"type": "reasoning", "summary": [], "content": [thought]},
                {
                    "type": "message",
                    "role": "assistant",
                    "content": [{"type": "output_text", "text": message["content"]}],
                },
                {"type": "function_call", "call_id": call["id"], **call["function"]},
            ]
        elif message["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": message["content"],
                }
            )
        else:
            items.append(
                {
                    "type": "message",
                    "role": "user",
                    "content": [{"type": "input_text", "text": message["content"]}],
                }
            )
    return {
        "model": MODEL,
        "instructions": system["content"],
        "input": items,
        "tools": [{"type": "function", **tool["function"]} for tool in chat["tools"]],
        "max_output_tokens": 1,
        "stream": True,
        "store": False,
        "client_metadata": {"turn_id": str(len(items))},
    }
