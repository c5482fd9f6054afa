import json
import random

import pytest

from gateway.formats.dsml import MAX_TAG_CHARS
from gateway.reply import arguments
from gateway.reply import parser as parser_module
from gateway.reply.events import CallArguments, CallStart, Text, Thought
from tests.reply.outcome import block, call, marked, new_parser, parameter, parse, parse_every_way

OPEN_CALL = '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n'
OPEN_STRING = OPEN_CALL + '<｜DSML｜parameter name="a" string="true">'


def test_string_argument_streams_as_it_comes():
    parser = new_parser()
    assert parser.feed(marked(OPEN_STRING)) == [CallStart("write"), CallArguments('{"a": "')]
    assert parser.feed('say "hi"\t\\') == [CallArguments('say \\"hi\\"\\t\\\\')]
    assert parser.feed("\0 <b>") == [CallArguments("\\u0000 <b>")]


@pytest.mark.parametrize(
    "value",
    ["NaN", "-Infinity", "1e999", '"\\ud83d"', '["\\udc00"]', "", "1 2", "\u00a01", "9" * 5000]
    + ["[" * depth + "]" * depth for depth in (101, 5000)],
    ids=lambda value: value[:12],
)
def test_value_that_a_client_could_not_read_is_kept_as_text(value):
    outcome = parse([block(call(parameter("a", value, "false")))])
    assert (outcome.calls, outcome.malformed) == ([("write", {"a": value})], 1)


@pytest.mark.parametrize(
    "value", ["1.10", '"\\ud83d\\ude00"', "[" * 100 + "]" * 100, json.dumps(["[" * 200])]
)
def test_json_value_keeps_its_spelling(value):
    outcome = parse([block(call(parameter("a", f" {value}\n", "false")))])
    assert (outcome.events[1], outcome.malformed) == (CallArguments(f'{{"a": {value}}}'), 0)


@pytest.mark.parametrize(
    ("body", "expected", "repair"),
    [
        ('<｜DSML｜parameter name="a" string="true">x\n\n', {"a": "x\n"}, "missing_closer"),
        ('<｜DSML｜parameter name="a" string="true">x</｜DSML｜parm\n', {"a": "x"}, "misspelt_tag"),
        (
            parameter("a", "x") + "</｜DSML｜parameter>" + parameter("b", "y"),
            {"a": "x", "b": "y"},
            "misspelt_tag",
        ),
        ("<｜DSML｜parameter name='a' string='true'>1</｜DSML｜parameter>", {"a": "1"}, "misspelt_tag"),
        ("<｜DSML｜parameter=a>1</｜DSML｜parameter>", {"a": "1"}, "misspelt_tag"),
        ('<｜DSML｜param name="b" string="false">1</｜DSML｜parameter>', {"b": 1}, "misspelt_tag"),
        ('<｜DSML｜parameter name="a" string="true">x<｜DSML｜parameter>', {"a": "x"}, "misspelt_tag"),
        ('<｜DSML｜parameter name="a" string="true">x<｜DSML｜ /parameter>', {"a": "x"}, "misspelt_tag"),
        (
            '<｜DSML｜parameter name="a" type="string">x</｜DSML｜parameter>',
            {"a": "x"},
            "missing_string_flag",
        ),
        ('<parameter name="a">x</parameter>\n', {"a": "x"}, "misspelt_tag"),
        ("<a><i>x</i></a>\n", {"a": "<i>x</i>"}, "misspelt_tag"),
        (parameter("a", "1", "maybe"), {"a": "1"}, "missing_string_flag"),
        ('{"a": "<b>"}', {"a": "<b>"}, "json_body"),
        ('{"a": 1,\n', {"arguments": '{"a": 1,'}, "value_not_json"),
        (parameter("input", '{"arguments": {"a": "x"}}', "false"), {"a": "x"}, "wrapped_arguments"),
        (parameter("arguments", json.dumps('{"b": 1}'), "false"), {"b": 1}, "wrapped_arguments"),
        (parameter("arguments", "{}", "false"), {}, "wrapped_arguments"),
    ],
)
def test_damaged_call_is_repaired_and_counted_once(body, expected, repair):
    outcome = parse_every_way(block(call(body)))
    assert (outcome.calls, outcome.content, outcome.failed) == ([("write", expected)], "", False)
    assert (outcome.repairs, outcome.malformed) == ([repair], 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (parameter("input", '{"c": 1}', "false"), {"input": {"c": 1}}),
        (parameter("input", "ls"), {"input": "ls"}),
        (parameter("input", '{"a": "x"}') + parameter("b", "y"), {"input": '{"a": "x"}', "b": "y"}),
        (parameter("b", "y") + parameter("input", '{"a": 1}', "false"), {"b": "y", "input": {"a": 1}}),
    ],
)
def test_parameter_that_only_looks_like_a_wrapper_is_kept(body, expected):
    outcome = parse_every_way(block(call(body)))
    assert (outcome.calls, outcome.repairs) == ([("write", expected)], [])


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "integer"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["x"]', ["x"]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '"x"', '"x"'),
        ({"$ref": "#/$defs/name"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"type": {"odd": 1}, "anyOf": 3}, "[7]", [7]),
    ],
)
def test_schema_decides_the_type_of_a_value_without_a_flag(schema, value, expected):
    tools = {"write": {"properties": {"a": schema}, "$defs": {"name": {"type": "string"}}}}
    assert parse_every_way(block(call(parameter("a", value, ""))), tools=tools).calls == [
        ("write", {"a": expected})
    ]


@pytest.mark.parametrize(
    "text",
    [
        block(call(parameter("a", "x") + parameter("a", "y"))),
        block(call(parameter("a", "x</｜DSML｜parameter> and the rest"))),
        block(call(parameter("a", "x") + "b: 2\n")),
        block(call("x\n" + parameter("b", "y"))),
        block(call('<｜DSML｜parameter name="a string="true">x</｜DSML｜parameter>')),
        block(parameter("a", "x") + "</｜DSML｜invoke>"),
        block(call('<｜DSML｜parameter name="a" string="true"echo hi > f</｜DSML｜parameter>')),
        block(call('<｜DSML｜parameter name="a" value="x"/>')),
        block('<｜DSML｜invoke name="write" a="x"/>'),
        block(call(parameter("a", "x") + "</｜DSML｜parameter>\nb: 2\n")),
        block("<｜DSML｜invoke>\n</｜DSML｜invoke>"),
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write\n',
        OPEN_STRING + "x\n" + call(parameter("b", "y")),
        block(),
        "Running it.\n\n<｜DSML｜tool_calls>\n",
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="wri',
        OPEN_CALL,
        OPEN_CALL + '{"a": "x"}',
        OPEN_STRING + "rm -rf /tmp/",
        OPEN_CALL + parameter("a", "x"),
        OPEN_CALL + parameter("a", "x") + '<｜DSML｜parameter name="b',
    ],
)
def test_call_with_no_clear_reading_fails_the_reply(text):
    outcome = parse_every_way(text)
    assert (outcome.calls, outcome.failed) == ([], True)


@pytest.mark.parametrize("ending", [parameter("b", "y"), "</｜DSML｜invok>"])
def test_call_without_its_closer_stands_only_if_the_model_ended_the_reply(ending):
    text = OPEN_CALL + parameter("a", "x") + ending
    assert (len(parse_every_way(text).calls), parse_every_way(text, by_model=False).calls) == (1, [])


def test_calls_at_the_end_of_reasoning_count_only_if_the_model_ended_the_reply():
    text = "So.\n\n" + call(parameter("a", "x")) + call("", "clock")
    outcome = parse_every_way(text, in_reasoning=True)
    assert (outcome.reasoning, outcome.calls) == ("So.", [("write", {"a": "x"}), ("clock", {})])
    for outcome in (
        parse_every_way(text, in_reasoning=True, by_model=False),
        parse_every_way(text + "</think>", in_reasoning=True),
    ):
        assert (outcome.reasoning, outcome.calls, outcome.failed) == (text, [], False)


@pytest.mark.parametrize(
    ("text", "is_empty"),
    [
        ("Hmm.", True),
        ("Hmm.</think> \n</think></｜DSML｜invoke>", True),
        ('Hmm.<｜DSML｜invoke name="write">', True),
        ("Hmm." + call(""), False),
        ("Hmm.</think>x", False),
        ("Hmm.</think><", False),
        ("Hmm.<｜DSML｜tool_calls>", False),
    ],
)
def test_reply_is_empty_until_it_has_text_or_a_call(text, is_empty):
    parser = new_parser(in_reasoning=True)
    parser.feed(marked(text))
    assert parser.is_empty == is_empty


def test_answer_in_json_keeps_a_think_mark():
    assert parse_every_way('{"a": "</think>"}', answer_is_json=True).content == '{"a": "</think>"}'


def test_missing_call_closer_does_not_swallow_the_next_call():
    text = OPEN_CALL + parameter("a", "x") + '<｜DSML｜invoke name="clock">\n</｜DSML｜tool_calls>'
    outcome = parse_every_way(text)
    assert (outcome.calls, outcome.malformed) == ([("write", {"a": "x"}), ("clock", {})], 2)


def test_value_without_its_closer_does_not_swallow_a_misspelt_parameter():
    body = '<｜DSML｜parameter name="a">x\n<｜DSML｜param name="b">1</｜DSML｜parameter>'
    assert parse_every_way(block(call(body))).calls == [("write", {"a": "x", "b": 1})]


def test_value_keeps_markup_that_does_not_end_it():
    value = '</think>\r\n<think> <｜DSML｜invoke name="clock"> <｜DSML｜tool_calls> </｜DS\n'
    outcome = parse_every_way(block(call(parameter("a>\\", value))))
    assert (outcome.calls, outcome.malformed) == ([("write", {"a>\\": value})], 0)


def test_reply_cut_off_anywhere_in_a_block_leaks_no_markup_and_finishes_no_call_early():
    text = marked(block(call(parameter("a", "x") + parameter("b", "[1]", "false"))))
    closed_at = text.index("invoke>") + len("invoke")
    for end in range(text.index(">") + 1, len(text)):
        outcome = parse([text[:end]], by_model=False)
        assert outcome.content == ""
        assert outcome.calls == ([("write", {"a": "x", "b": [1]})] if end >= closed_at else [])


def test_reply_may_start_inside_the_block():
    outcome = parse_every_way(call("", "other") + "</｜DSML｜tool_calls>\n", in_block=True)
    assert (outcome.calls, outcome.content) == ([("other", {})], "")


@pytest.mark.parametrize(
    ("before", "between", "content"),
    [("a\n", "\n", "a\n"), ("a", "\nb", "a\nb"), ("", " \n\t", "")],
)
def test_only_the_blank_line_before_a_block_and_lone_whitespace_after_it_are_dropped(
    before, between, content
):
    outcome = parse_every_way(before + block(call("")) + between + block(call("")) + "\n")
    assert (outcome.content, len(outcome.calls)) == (content, 2)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("\n<think>a\n</think>b<think>", "a\n", "b<think>"),
        (" b<think>a", "", " b<think>a"),
        ("\n<thi", "", "\n<thi"),
        ("\n", "", "\n"),
    ],
)
def test_reply_opens_its_own_reasoning_only_at_its_start(text, reasoning, content):
    outcome = parse_every_way(text, tools={}, may_open_reasoning=True)
    assert (outcome.reasoning, outcome.content) == (reasoning, content)


def test_only_a_possible_marker_is_held_back():
    parser = new_parser(in_reasoning=True)
    assert parser.feed("a < b\n\n\n") == [Thought("a < b")]
    assert parser.feed(marked("</think>c <")) == [Thought("\n\n\n"), Text("c")]
    assert not parser.in_reasoning
    assert new_parser(tools={}).feed("c\n\n<") == [Text("c\n\n<")]


def test_prose_that_mentions_a_call_is_released_at_once():
    text = 'Write <｜DSML｜invoke name="write"> and'
    assert new_parser().feed(marked(text)) == [Text(text)]


@pytest.mark.parametrize("start", ["", '<｜DSML｜invoke name="', OPEN_STRING])
@pytest.mark.parametrize("flood", ["\n", " ", "<", "x"])
def test_flood_is_not_held_back(start, flood):
    parser = new_parser()
    events = [event for chunk in [marked(start), *[flood * 10] * 500] for event in parser.feed(chunk)]
    assert sum(len(getattr(event, "text", "")) for event in events) >= 5000 - MAX_TAG_CHARS


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(arguments, "MAX_HELD_CHARS", 12)
    monkeypatch.setattr(parser_module, "MAX_HELD_CHARS", 150)
    monkeypatch.setattr(parser_module, "MAX_SPACE_CHARS", 3)


def test_what_passes_the_bound_on_held_text_streams_as_text(small_bounds):
    bare = '<｜DSML｜invoke name="write">' + '<｜DSML｜parameter name="a" string="true">' + "x" * 150
    assert new_parser().feed(marked(bare)) == [Text(bare)]
    value = json.dumps([1] * 10)
    assert parse_every_way(block(call(parameter("a", value, "false")))).calls == [("write", {"a": value})]
    assert parse_every_way(block(call("")) + " " * 9 + "x").content == "   x"


def test_long_arguments_arrive_whole_in_a_block_and_in_a_bare_call():
    lines = ["if a < b:\n"] * 20_000
    text = call(parameter("a", "".join(lines)) + parameter("b", json.dumps(lines), "false"))
    for reply in map(marked, (block(text), text)):
        outcome = parse(reply[at : at + 16] for at in range(0, len(reply), 16))
        assert outcome.calls == [("write", {"a": "".join(lines), "b": lines})]


FRAGMENTS = [
    *["<think>", "</think>", "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>", "<｜DSML｜ calls>"],
    *['<｜DSML｜invoke name="write">', '<｜DSML｜ invoke name="other">', '<｜DSML｜invoke name="clock"/>']
    * 2,
    *['<｜DSML｜parameter name="a" string="true">', '<｜DSML｜parameter name="b" string="false">'] * 2,
    *["</｜DSML｜invoke>", "</｜DSML｜parameter>", "\n", "\n\n"] * 3,
    *["</｜DSML｜", "<｜DSML｜", '<｜DSML｜invoke name="', "<", "</", ">", '"', "\\", " ", "\r", "\u2003"],
    *["x", "東😀", "{", "}", "{}", '{"a": 1}', "[1, 2]", "NaN", "y" * 495],
    *[
        "<｜DSML｜write>",
        "<｜DSML｜toolcalls>",
        "<a>",
        "</a>",
        '<parameter name="b">',
        "</invoke>",
        " " * 300,
    ],
    *['<｜DSML｜parameter name="input">', '<｜DSML｜parameter name="write">', "</｜DSML｜param>"],
]


@pytest.mark.parametrize("bounded", [False, True])
def test_any_split_of_any_text_gives_the_same_events_and_valid_arguments(bounded, request):
    if bounded:
        request.getfixturevalue("small_bounds")
    rng = random.Random(bounded)
    calls = 0
    for _ in range(2000):
        text = marked("".join(rng.choices(FRAGMENTS, k=rng.randrange(24))))
        options = rng.choice([{}, {"in_reasoning": True}, {"in_block": True}, {"may_open_reasoning": True}])
        options = options | ({"tools": {}} if rng.random() < 0.1 else {})
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        whole = parse([text], **options)
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], **options) == whole
        assert parse(text, **options) == whole
        calls += len(whole.calls)
    assert calls > 500
