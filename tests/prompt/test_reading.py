"""From a body to a conversation, on each of the three APIs."""

import json

import pytest

from gateway.conversation.turns import Assistant, Defaults, ToolCall, ToolResult, User
from gateway.errors import InvalidRequest
from tests.prompt.support import CHAT, MESSAGES, REQUESTS, RESPONSES, TEMPLATES, read, render, request

HELLO = [{"role": "user", "content": "Hello"}]


def body(path, items=HELLO, **fields):
    return {REQUESTS[path].items_field: items} | fields


def past_call(path, arguments):
    call = {"name": "f", "arguments": arguments}
    item = {
        CHAT: {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
        MESSAGES: {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": arguments}],
        },
        RESPONSES: {"type": "function_call", "call_id": "1", **call},
    }[path]
    return body(path, [*HELLO, item, *HELLO])


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"thinking": {"type": "adaptive"}}, {"thinking": {"type": "disabled"}, "reasoning_effort": "max"}),
        ({"thinking": True}, {"thinking": False}),
        ({"enable_thinking": True}, {"enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}),
        ({"reasoning": {"enabled": True}}, {"reasoning": {"enabled": False}}),
        *(
            ({"chat_template_kwargs": {key: on}}, {"chat_template_kwargs": {key: off}})
            for key, on, off in [
                ("thinking", True, False),
                ("enable_thinking", True, False),
                ("thinking_mode", "thinking", "chat"),
                ("reasoning_effort", "max", "none"),
            ]
        ),
    ],
)
def test_every_spelling_of_thinking_overrides_the_default(path, on, off):
    assert read(path, body(path, **on), thinking=False).setup.thinking
    assert not request(path, body(path, **off)).conversation(Defaults(True, "high", True)).setup.thinking


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, {"max_tokens": 2, "top_logprobs": None}),
        (CHAT, {"logprobs": True}, {"top_logprobs": 0}),
        (CHAT, {"logprobs": True, "top_logprobs": 3}, {"top_logprobs": 3}),
        (CHAT, {"logprobs": False, "top_logprobs": 0}, {"top_logprobs": None}),
        (CHAT, {"thinking_token_budget": 0}, {"thinking_budget": 0}),
        (CHAT, {"reasoning": {"max_tokens": 5}}, {"thinking_budget": 5}),
        (CHAT, {"chat_template_kwargs": {"thinking_budget": 5}}, {"thinking_budget": 5}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 5}}, {"thinking_budget": 5}),
        (MESSAGES, {"stop_sequences": ["a"], "top_k": 4}, {"stop": ["a"], "top_k": 4}),
        (RESPONSES, {"max_output_tokens": 7, "top_logprobs": 0}, {"max_tokens": 7, "top_logprobs": None}),
    ],
)
def test_each_apis_sampling_fields_are_folded_into_one_spelling(path, fields, expected):
    sampling = request(path, body(path, **fields)).sampling()
    assert {name: getattr(sampling, name) for name in expected} == expected


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        (None, {}),
        ('{"a": "cut', '{"a": "cut'),
        ("[1]", "[1]"),
        ('{"a": NaN}', '{"a": NaN}'),
        (r'{"a": "\ud83e \\ud83e \ud83e\udd14 \uDD14"}', {"a": "\ufffd \\ud83e 🤔 \ufffd"}),
    ],
)
def test_past_arguments_are_read_leniently(path, arguments, expected):
    assert read(path, past_call(path, arguments)).turns[1] == Assistant(calls=(ToolCall("1", "f", expected),))


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("depth", [127, 128, 900, 5000])
def test_deep_arguments_stay_text_and_deep_schemas_are_refused(path, depth):
    deep = '{"a":' + "[" * depth + "]" * depth + "}"
    assert isinstance(read(path, past_call(path, deep)).turns[1].calls[0].arguments, str) == (depth >= 128)
    assert all("[" * depth in render(dialect, path, past_call(path, deep)).text() for dialect in TEMPLATES)

    function = {"name": "f", "parameters": "DEEP", "input_schema": "DEEP"}
    text = json.dumps(body(path, tools=[function | {"function": function}])).replace('"DEEP"', deep).encode()
    if depth < 128:
        assert "[" * depth in render("v4", path, text).text()
    else:
        with pytest.raises(InvalidRequest, match="nested"):
            read(path, text)


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
    ],
)
def test_image_becomes_a_placeholder(path, part):
    item = {"role": "user", "content": [{"type": "text", "text": "See"}, part]}
    assert read(path, body(path, [item])).turns == [
        User("See\n\n[image omitted: this model reads only text]")
    ]


def test_plain_text_document_is_read_and_hosted_blocks_leave_no_trace():
    documents = [
        {"type": "document", "source": {"type": kind, "data": "Notes"}} for kind in ("text", "base64")
    ]
    hosted = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}},
    ]
    messages = [
        {"role": "assistant", "content": hosted},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": documents}]},
    ]
    expected = [Assistant(), ToolResult("1", "Notes\n\n[document omitted: this model reads only text]")]
    assert read(MESSAGES, {"messages": messages}).turns == expected


def test_what_claude_code_varies_never_reaches_the_setup():
    billing = "x-anthropic-billing-header: cch=1;"
    tool, cached = {"name": "f", "input_schema": {}}, {"cache_control": {"type": "ephemeral"}}
    setups = [
        read(MESSAGES, body(MESSAGES, system=system, tools=[tool | extra])).setup
        for system, extra in [
            ("Be calm.", {}),
            ([{"type": "text", "text": billing}, {"type": "text", "text": "Be calm.", **cached}], cached),
            (f"{billing}\nBe calm.", {}),
        ]
    ]
    assert setups[0] == setups[1] == setups[2]


def test_turns_know_the_item_they_start_in():
    items = [
        {"role": "system", "content": ""},
        *HELLO,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
        {"type": "web_search_call", "action": {}},
        {"type": "custom_tool_call", "call_id": "1", "name": "f", "namespace": "n", "input": "I"},
        {"role": "assistant", "content": "A"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "O"}]},
    ]
    conversation = read(RESPONSES, {"input": items})
    assistant = Assistant("A", "R", (ToolCall("1", "f", {"input": "I"}, "n"),))
    assert conversation.turns == [User("Hello"), assistant, ToolResult("1", "O")]
    assert conversation.origins == [1, 2, 6]


@pytest.mark.parametrize("path", REQUESTS)
def test_arguments_with_a_flood_of_values_stay_text(path):
    flood, quoted = (json.dumps({"a": value}) for value in ([[]] * 250_001, "[], " * 250_001))
    calls = [read(path, past_call(path, text)).turns[1].calls[0] for text in (flood, quoted)]
    assert [call.arguments for call in calls] == [flood, json.loads(quoted)]


@pytest.mark.parametrize(
    "thought", [{"type": "thinking", "thinking": "Hm"}, {"type": "reasoning", "text": "Hm"}]
)
def test_reasoning_replayed_as_a_part_of_chat_content_is_not_shown_as_text(thought):
    parts = [thought, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes"}]
    messages = [
        *HELLO,
        {"role": "assistant", "content": parts},
        {"role": "user", "content": [{"text": None}]},
    ]
    assert read(CHAT, body(CHAT, messages)).turns[1:] == [Assistant("Yes", "Hm"), User("")]


@pytest.mark.parametrize("schema", [None, {"type": "array"}])
def test_json_object_takes_a_schema_beside_it_or_a_null_one(schema):
    asked = body(CHAT, response_format={"type": "json_object", "schema": schema})
    assert read(CHAT, asked).setup.reply_format.schema == schema


PREFILL = [*HELLO, {"role": "assistant", "content": "{", "prefix": True}]
NAMESPACE = {"type": "namespace", "name": "n", "description": "x" * 1000, "tools": [{"name": "f"}] * 501}


@pytest.mark.parametrize(
    ("path", "fields", "start"),
    [
        *(
            (path, {name: "x" if name != "top_logprobs" else 1}, f"{name}: not supported")
            for path in REQUESTS
            for name in REQUESTS[path].refused
        ),
        (CHAT, {"messages": []}, "messages: at least one"),
        (CHAT, {"messages": [*HELLO, {"role": "user", "content": 1}]}, "messages[1].content: "),
        (CHAT, {"messages": [{"role": "x" * 9999}]}, "messages[0].role: "),
        (CHAT, {"tool_choice": "required"}, "tool_choice: "),
        (CHAT, {"tool_choice": {"function": {"name": "x" * 9999}}}, "tool_choice: 'xxx"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools[0].function.parameters: "),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].name: "),
        (CHAT, {"response_format": {"type": "regex"}}, "response_format.type: "),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format: "),
        (
            CHAT,
            {"messages": PREFILL, "response_format": {"type": "json_object"}},
            "messages: a final assistant",
        ),
        (CHAT, {"continue_final_message": True}, "continue_final_message: "),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt: "),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort: "),
        (CHAT, {"chat_template_kwargs": {"thinking": "no"}}, "chat_template_kwargs.thinking: "),
        (CHAT, {"logprobs": False, "top_logprobs": 2}, "top_logprobs: "),
        (MESSAGES, {"n": 2}, "n: "),
        (MESSAGES, {"tools": [{"input_schema": {}}]}, "tools[0].name: "),
        (RESPONSES, {"conversation": "c"}, "conversation: not supported"),
        (RESPONSES, {"input": [{"content": "Hi"}]}, "input[0].role: "),
        (RESPONSES, {"tools": [NAMESPACE] * 9}, "tools[3]: the names and descriptions"),
        (MESSAGES, {"stop_sequences": ["x"] * 33}, "stop_sequences: 33 strings"),
    ],
)
def test_refusal_is_short_and_names_the_field(path, fields, start):
    with pytest.raises(InvalidRequest) as refusal:
        request(path, body(path) | fields).sampling()
        read(path, body(path) | fields)
    assert str(refusal.value).startswith(start)
    assert len(str(refusal.value)) < 250
