import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.admission import model_name as finder
from gateway.admission.model_name import model_name

MESSAGES = [{"role": "user", "content": 'It says "model": "quoted". ' * 1000}] * 150  # 4 MB
TOOLS = [{"name": "task", "input_schema": {"properties": {"model": {"type": "string"}}}, "x": "y" * 90_000}]


@pytest.mark.parametrize(
    "body",
    [
        {"model": "small", "messages": MESSAGES, "tools": TOOLS},
        {"messages": MESSAGES, "tools": TOOLS, "model": "small"},
        {
            "max_tokens": 1,
            "messages": MESSAGES,
            "model": "small",
            "tools": TOOLS,
        },  # Anthropic's Python client
        {"tools": TOOLS, "model": "small", "messages": MESSAGES},
        {"metadata": {"model": "a"}, "messages": MESSAGES, "model": "small", "extra": {"model": "b"}},
    ],
    ids=["first", "last", "before the tools", "after the tools", "between namesakes"],
)
async def test_the_messages_of_a_long_body_are_not_parsed(body, monkeypatch):
    parsed, decode = [], finder._decode
    monkeypatch.setattr(finder, "_decode", lambda data: parsed.append(len(data)) or decode(data))
    assert await model_name(json.dumps(body).encode()) == "small"
    assert sum(parsed) < 300_000


names = st.sampled_from(["model", 'x"model', "model\\", "a", '"model":"b"', "é", "}", '",'])
leaves = names | st.none() | st.sampled_from([700, 3000, 300_000]).map("z".__mul__)
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=8)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.dictionaries(names, values), st.sampled_from([None, 1]), st.booleans())
async def test_the_name_is_the_one_that_a_whole_parse_finds(body, indent, has_mark):
    data = codecs.BOM_UTF8 * has_mark + json.dumps(body, indent=indent).encode()
    expected = body.get("model")
    assert await model_name(data) == (expected if isinstance(expected, str) else None)


@pytest.mark.parametrize(
    ("middle", "name"),
    [(r'"mod\u0065l": "small"', "small"), (r'"x": "\ud83d", "model": "small"', "small"), ('"model": ', None)],
)
async def test_an_escaped_key_half_an_emoji_and_a_broken_body(middle, name):
    padding = "z" * 300_000
    assert await model_name(f'{{"a": "{padding}", {middle}, "b": "{padding}"}}'.encode()) == name
