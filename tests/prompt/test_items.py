"""The items and blocks that clients send beside plain messages, calls and results."""

import json

import pytest

from gateway.conversation.turns import Assistant, Defaults, ToolCall, ToolResult, User
from gateway.errors import InvalidRequest
from tests.prompt.support import CHAT, MESSAGES, REQUESTS, RESPONSES, TEMPLATES, read, render, request
from tests.prompt.test_recipe import reference

HELLO = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "Hi"}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Find",
    "parameters": {"type": "object"},
}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, **more}


def additional(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": tools}


def searched(*tools):
    return [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": tools},
    ]


def test_tool_search_on_v41_is_written_as_deepseek_writes_it():
    found = searched(
        function("a"), {"type": "namespace", "name": "n", "description": "D", "tools": [function("b")]}
    )
    body = {"model": "default", "tools": [SEARCH], "input": [HELLO, *found]}
    assert render("v41", RESPONSES, body).text() == reference("v41", RESPONSES, body)


def test_tool_addition_on_v41_is_written_as_deepseek_writes_it():
    blocks = [
        {"type": "text", "text": "T"},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
    ]
    tools = [
        {"name": name, "input_schema": {"type": "object"}, "defer_loading": name == "b"} for name in "ab"
    ]
    body = {"model": "default", "max_tokens": 1, "thinking": {"type": "adaptive"}, "tools": tools}
    body["messages"] = [HELLO, {"role": "system", "content": blocks}]
    assert render("v41", MESSAGES, body).text() == reference("v41", MESSAGES, body)


@pytest.mark.parametrize("dialect", TEMPLATES)
@pytest.mark.parametrize("later", [[additional(function("late")), HELLO], searched(function("late"))])
def test_tool_declared_later_is_listed_once_and_v41_keeps_its_prefix(dialect, later):
    first = [additional(function("early")), HELLO]
    before, after = (
        render(dialect, RESPONSES, {"input": items}).text()
        for items in (first, [*first, REPLY, *later, *later])
    )
    assert after.count('{"name": "early"') == after.count('{"name": "late"') == 1
    assert after.startswith(before) == (dialect == "v41")


def test_tool_that_is_declared_again_has_its_newest_schema():
    body = {
        "tools": [function("a"), function("b")],
        "input": [HELLO, *searched(function("a", description="New"))],
    }
    assert [(tool.name, tool.description) for tool in read(RESPONSES, body).setup.tools] == [
        ("a", "New"),
        ("b", ""),
    ]


def test_namespaces_share_one_limit_across_items():
    namespace = {"type": "namespace", "name": "n", "description": "x" * 1000, "tools": [{"name": "f"}] * 501}
    with pytest.raises(InvalidRequest, match=r"input\[3\].tools\[0\]: the names"):
        read(RESPONSES, {"input": [*[additional(namespace)] * 9, HELLO]})


def test_newest_configuration_update_replaces_the_requests_effort_and_format():
    updates = [{"reasoning": {"effort": "low"}}, {"text": {"format": {"type": "json_object"}}}]
    items = [HELLO, *({"type": "configuration_update", **each} for each in updates)]
    setup = read(RESPONSES, {"input": items, "reasoning": {"effort": "none"}}).setup
    assert (setup.thinking, setup.effort, setup.reply_format is not None) == (True, "low", True)
    with pytest.raises(InvalidRequest, match=r"input\[1\].tools: not supported"):
        read(RESPONSES, {"input": [HELLO, {"type": "configuration_update", "tools": {"replace": []}}]})


def test_shell_call_from_another_model_is_shown_with_its_output():
    items = [
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
    ]
    assert read(RESPONSES, {"input": items}).turns == [
        Assistant(calls=(ToolCall("1", "shell", {"commands": ["ls"]}),)),
        ToolResult("1", '[{"stdout": "a.txt"}]'),
    ]


@pytest.mark.parametrize("result", [{"degrees": 7}, {"type": "image", "path": "a.png"}])
def test_result_that_is_an_object_is_shown_as_json(result):
    blocks = [{"type": "tool_result", "tool_use_id": "1", "content": result}]
    expected = [ToolResult("1", json.dumps(result, separators=(",", ":")))]
    for path in (CHAT, MESSAGES):
        assert read(path, {"messages": [{"role": "user", "content": blocks}]}).turns == expected
    for kind in ("function_call_output", "computer_call_output"):
        assert (
            read(RESPONSES, {"input": [{"type": kind, "call_id": "1", "output": result}]}).turns == expected
        )


def test_only_replies_up_to_the_last_call_are_joined():
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "custom": {"name": "f", "input": "I"}}]}
    conversation = read(CHAT, {"messages": [HELLO, REPLY, REPLY, calling, REPLY, REPLY, HELLO]})
    joined = Assistant("Hi\n\nHi", "", (ToolCall("1", "f", {"input": "I"}),))
    assert conversation.turns == [User("Hello"), joined, Assistant("Hi"), Assistant("Hi"), User("Hello")]
    assert conversation.origins == [0, 1, 4, 5, 6]


def test_tools_that_wait_for_a_hosted_search_are_listed():
    tools = [
        {"type": "tool_search_tool_regex_20251119"},
        {"name": "f", "input_schema": {}, "defer_loading": True},
    ]
    assert '{"name": "f"' in render("v41", MESSAGES, {"messages": [HELLO], "tools": tools}).text()


def test_blocks_nested_without_end_are_refused():
    block = {"type": "text", "text": "x"}
    for _ in range(50):
        block = {"type": "search_result", "content": [block]}
    with pytest.raises(InvalidRequest, match="nested more than 4"):
        read(MESSAGES, {"messages": [{"role": "user", "content": [block]}]})


@pytest.mark.parametrize(
    ("fields", "by_default", "thinks"),
    [
        ({}, False, False),
        ({"output_config": {"effort": "high"}}, False, False),
        ({}, True, True),
        ({"output_config": {"effort": "none"}}, True, False),
    ],
)
def test_silence_on_messages_is_off_unless_the_operator_says_otherwise(fields, by_default, thinks):
    asked = request(MESSAGES, {"messages": [HELLO], **fields})
    assert asked.conversation(Defaults(True, messages_thinking=by_default)).setup.thinking is thinks


@pytest.mark.parametrize("path", REQUESTS)
def test_names_of_unknown_types_are_few_and_short(path):
    parts = [{"type": f"{number}{'x' * 1000}", "text": "kept"} for number in range(100)]
    asked = request(path, {REQUESTS[path].items_field: [{"role": "user", "content": parts}]})
    assert asked.conversation(Defaults(True)).turns == [User("\n\n".join(["kept"] * 100))]
    assert [len(name) for name in asked.unknown_types] == [64] * 8
