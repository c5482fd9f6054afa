"""Seeded random conversations, in the wire format of each API."""

import json

from tests.prompt.support import CHAT, MESSAGES

WORDS = [
    "alpha",
    " beta",
    "\n",
    "\n\n",
    "  ",
    "日本語",
    "🙂",
    '"q"',
    "\\",
    "<b>",
    "</think>",
    "<｜User｜>",
    "{x}",
]
NAMES = ["read", "write", "search"]
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"description": "é"}}}


def text(rng):
    return "w" + "".join(rng.choices(WORDS, k=rng.randrange(4)))


def arguments(rng):
    values = [text(rng), 3, -1.5, True, None, [1, text(rng)], {"k": {"b": 1, "a": []}}]
    return {key: rng.choice(values) for key in rng.sample("zyx", rng.randrange(4))}


def fields(rng, path):
    """All of a body but its history."""
    names = NAMES if rng.random() < 0.7 else []
    thinking, effort = rng.random() < 0.7, rng.choice(["low", "medium", "high", "max"])
    body = {"model": "default"}
    if path == MESSAGES:
        body |= {"max_tokens": 99, "thinking": {"type": "adaptive" if thinking else "disabled"}}
        body |= {"output_config": {"effort": effort}}
        tools = [
            {
                "name": name,
                "description": text(rng),
                "input_schema": SCHEMA,
                "defer_loading": name != "search",
            }
            for name in names
        ]
        if rng.random() < 0.5:
            body["system"] = [{"type": "text", "text": text(rng)} for _ in range(rng.randint(1, 2))]
    elif path == CHAT:
        body["reasoning_effort"] = effort if thinking else "none"
        tools = [
            {"type": "function", "function": {"name": name, "description": text(rng), "parameters": SCHEMA}}
            for name in names
        ]
    else:
        body["reasoning"] = {"effort": effort if thinking else "none"}
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in names]
        if rng.random() < 0.5:
            body["instructions"] = text(rng)
    return body | {"tools": tools} if tools else body


def said(rng, path, role):
    kind = "text" if path in (CHAT, MESSAGES) else "input_text"
    parts = [{"type": kind, "text": text(rng)} for _ in range(rng.randint(1, 2))]
    return [{"role": role, "content": parts if rng.random() < 0.5 else text(rng)}]


def assistant(rng, path, ids):
    content, reasoning = text(rng) if rng.random() < 0.6 or not ids else "", text(rng)
    calls = [(id, rng.choice(NAMES), arguments(rng)) for id in ids]
    if path == CHAT:
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(values)}}
            for id, name, values in calls
        ]
        return [message | {"tool_calls": listed} if calls else message]
    if path == MESSAGES:
        blocks = [{"type": "thinking", "thinking": reasoning, "signature": "s"}]
        blocks += [{"type": "text", "text": content}] if content else []
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": values} for id, name, values in calls
        ]
        return [{"role": "assistant", "content": blocks}]
    items = [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}]
    for _ in range(rng.randint(1, 2) if content else 0):
        items.append(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": content}]}
        )
    return items + [
        {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(values)}
        for id, name, values in calls
    ]


def results(rng, path, ids, loadable=None):
    """Each name in `loadable` is referred to at most once; without it, any tool any number of times."""
    ids = rng.sample(ids, len(ids))
    if path == CHAT:
        return [{"role": "tool", "tool_call_id": id, "content": text(rng)} for id in ids]
    if path != MESSAGES:
        return [{"type": "function_call_output", "call_id": id, "output": text(rng)} for id in ids]
    blocks = []
    for id in ids:
        content = text(rng)
        if rng.random() < 0.3 and loadable != []:
            names = rng.sample(NAMES, 2) if loadable is None else [loadable.pop()]
            content = [{"type": "tool_reference", "tool_name": name} for name in names]
        blocks.append({"type": "tool_result", "tool_use_id": id, "content": content})
    if rng.random() < 0.3:
        blocks.append({"type": "text", "text": text(rng)})
    return [{"role": "user", "content": blocks}]


def other_item(rng, path):
    """One of those that declare or load tools, change the setup, or leave no trace."""
    name = rng.choice([*NAMES, "extra", "more"])
    if path == CHAT:
        blocks = [{"type": "tool_result", "tool_use_id": "a", "content": text(rng)}, {"type": "hologram"}]
        billing = {"role": "system", "content": "x-anthropic-billing-header: cch=1;"}
        return rng.choice([{"role": "user", "content": blocks}, billing])
    if path == MESSAGES:
        kind = rng.choice(["tool_addition", "tool_addition", "tool_removal"])
        change = {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        compaction = {"type": "compaction", "content": text(rng), "tool_changes": [change]}
        return rng.choice(
            [{"role": "system", "content": [change]}, {"role": "assistant", "content": [compaction]}]
        )
    tools = [{"type": "function", "name": name, "parameters": SCHEMA}]
    if rng.random() < 0.3:
        tools = [{"type": "namespace", "name": "n", "tools": tools}]
    return rng.choice(
        [
            {"type": "additional_tools", "role": "developer", "tools": tools},
            {"type": "tool_search_output", "call_id": "a", "tools": tools, "execution": "client"},
            {"type": "tool_search_output", "tools": tools, "execution": "server"},
            {"type": "tool_search_call", "call_id": "a", "arguments": {"query": text(rng)}},
            {"type": "configuration_update", "reasoning": {"effort": rng.choice(["low", "max"])}},
            {"type": "agent_message", "content": [{"type": "input_text", "text": text(rng)}]},
            {"type": "hologram", "content": 5},
        ]
    )


def disorderly_history(rng, path, other_items=False):
    """Any item after any other: unanswered calls, results of no call, empty and late system messages."""
    history = []
    for _ in range(rng.randint(1, 6)):
        ids = rng.sample("abc", rng.randrange(4))
        kind = rng.randrange(12 if other_items else 10)
        if kind > 9:
            history.append(other_item(rng, path))
        elif kind < 4:
            items = assistant(rng, path, ids)
            history += items[rng.randrange(len(items)) :]
        elif kind < 6:
            history += results(rng, path, ids or ["a"])
        elif kind < 9:
            history += said(
                rng,
                path,
                rng.choice(["user", "user", "system", "system" if path == MESSAGES else "developer"]),
            )
        else:
            history.append({"role": "system", "content": ""})
    return history
