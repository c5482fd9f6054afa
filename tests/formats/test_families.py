"""The families that write `<tool_call>`: their replies, whole and in pieces, and their grammars."""

import json
import random

import pytest

from gateway.conversation.turns import Setup, Tool
from gateway.formats.choosing import FORMATS
from gateway.prompt.constraint import constrain
from gateway.reply.events import CallArguments, CallEnd, CallStart, Text
from gateway.reply.marks import STAND_INS
from gateway.reply.parser import Parser

TYPES = {"path": "string", "text": "string", "count": "integer", "force": "boolean"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()} | {"tags": {"type": "array", "items": {}}}
TOOLS = {
    "write": {"type": "object", "properties": PROPERTIES, "required": ["path"]},
    "now": {"type": "object", "properties": {}},
}
CODE = '\n    if a < b:\n\t\tprint("é😀 \\n </tool_call> </parameter> </arg_value> {[")  \n\n'
ARGUMENTS = {"path": "007", "text": CODE, "count": 3, "force": True, "tags": ['"]}', {"a": [None]}]}
FAILED = "failed"


def plain(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def qwen(name, arguments):
    lines = "".join(f"<parameter={key}>\n{plain(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def glm(name, arguments, end="\n"):
    pairs = (
        f"<arg_key>{k}</arg_key>{end}<arg_value>{plain(v)}</arg_value>{end}" for k, v in arguments.items()
    )
    return f"<tool_call>{name}{end}{''.join(pairs)}</tool_call>"


def glm_47(name, arguments):
    return glm(name, arguments, end="")


FAMILIES = [("hermes", hermes), ("qwen3-xml", qwen), ("glm", glm), ("glm", glm_47)]
each_family = pytest.mark.parametrize(("family", "spell"), FAMILIES)


def read_chunks(family, chunks):
    parser = Parser(FORMATS[family].scanner, TOOLS, may_open_reasoning=True)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(by_model=True)
    text, calls = "", []
    for event in events:
        match event:
            case Text():
                text += event.text
            case CallStart():
                name, arguments = event.name, ""
            case CallArguments():
                arguments += event.text
            case CallEnd():
                calls.append((name, json.loads(arguments)))
    return FAILED if parser.ended_in_call else (text, calls)


def read(family, reply):
    whole = read_chunks(family, [reply])
    assert read_chunks(family, reply) == whole
    for at in range(1, len(reply)):
        assert read_chunks(family, [reply[:at], reply[at:]]) == whole, at
    return whole


@each_family
def test_calls_keep_white_space_and_take_types_from_the_schema(family, spell):
    calls = [("write", ARGUMENTS), ("now", {}), ("write", {"path": ""})]
    reply = "On it.\n\n" + "\n".join(spell(*call) for call in calls)
    assert read(family, reply) == ("On it.", calls)


@each_family
def test_a_long_argument_streams(family, spell):
    parser = Parser(FORMATS[family].scanner, TOOLS)
    start, _, _ = spell("write", {"text": "word " * 50 + "END"}).partition("END")
    events = [event for char in start for event in parser.feed(char)]
    assert "".join(event.text for event in events if isinstance(event, CallArguments)).count("word") == 50


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize(
    "reply",
    [
        "Put <tool_call> before it and </tool_call> after it, as with <function=other>. 1 < 2 <tool",
        "Use <tool_call>...</tool_call> here.",
        "The marker is `<tool_call>`.",
    ],
)
def test_a_mention_of_the_tags_is_text(family, reply):
    assert read(family, reply) == (reply, [])


@each_family
def test_no_call_is_made_from_a_reply_that_ends_early(family, spell):
    arguments = {"path": "a b", "count": 12}
    reply = spell("write", arguments)
    for end in range(len("<tool_call>"), len(reply)):
        outcome = read_chunks(family, [reply[:end]])
        assert outcome == FAILED or outcome[1] == [("write", arguments)], reply[:end]


PATH = ("", [("write", {"path": "a"})])
BOTH = ("", [("write", {"path": "a", "force": True})])
QWEN_BOTH, GLM_PATH = qwen(*BOTH[1][0]), glm(*PATH[1][0])
TWICE = ("", PATH[1] * 2)
XML = '<a>\n  <parameter name="b">\n  </parameter>\n  <parameter name="c"/>\n</param>'
HEAD = '<tool_call>{"name": "write", "arguments": '


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("hermes", '<tool_call>{"arguments": {"path": "a"}, "name": "write"}\n</tool_call>', PATH),
        ("hermes", '<tool_call>[{"name":"write","parameters":{"path":"a"}}]</tool_call>', PATH),
        ("hermes", '<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>', ("", [("now", {})] * 2)),
        ("hermes", HEAD + r'"{\"path\": \"a\"}"}</tool_call>', PATH),
        ("hermes", HEAD + '{"arguments": {"path": "a"}}}</tool_call>', PATH),
        ("hermes", HEAD + '{"path": "a"}</tool_call>', PATH),
        ("hermes", HEAD + '{"path": "a",}}}</tool_call>', PATH),
        ("hermes", HEAD + '{"path": "a"}}', PATH),
        ("hermes", HEAD + '{"path": "a"}}\nDone, [ok]', ("\nDone, [ok]", PATH[1])),
        ("hermes", HEAD + '{"path": "a", "force": "true"}}</tool_call>', BOTH),
        ("hermes", HEAD + r'{"p\u0061th": "\d\ud83d"}}', ("", [("write", {"path": "\\d\ufffd"})])),
        ("hermes", HEAD + '{"path": "say "hi" now"}}</tool_call>', FAILED),
        ("hermes", HEAD + '{"path": "a"}}, "force": true}</tool_call>', FAILED),
        ("hermes", HEAD + '{"path": "a"}, "force": true}</tool_call>', FAILED),
        ("hermes", '<tool_call>{"arguments": {"path": "a"}}</tool_call>', FAILED),
        ("hermes", "<tool_call>{'name': 'now'}</tool_call>", FAILED),
        ("hermes", HEAD + """{"path": 'a', "force": True}}</tool_call>""", BOTH),
        ("hermes", HEAD + '{"tags": [1, 2}}}</tool_call>', FAILED),
        ("hermes", HEAD + '{"count": 1 000}}</tool_call>', FAILED),
        (
            "hermes",
            '<tool_call>{"arguments": {"tags": ["'
            + STAND_INS["</think>"]
            + '"]}, "name": "write"}</tool_call>',
            ("", [("write", {"tags": ["</think>"]})]),
        ),
        ("qwen3-xml", QWEN_BOTH.replace("</parameter>", "</param>"), BOTH),
        ("qwen3-xml", QWEN_BOTH.replace("=force", ' name="force"'), FAILED),
        ("qwen3-xml", QWEN_BOTH.replace("<parameter=force", "</function>\n<parameter=force"), FAILED),
        ("qwen3-xml", (qwen(*PATH[1][0]) * 2).replace("</function>\n</tool_call>", "", 1), TWICE),
        ("qwen3-xml", qwen("write", {"text": XML}), ("", [("write", {"text": XML})])),
        ("glm", GLM_PATH.replace("</arg_value>", "") + GLM_PATH, TWICE),
        ("glm", GLM_PATH.removesuffix("</tool_call>") + GLM_PATH, FAILED),
        ("glm", GLM_PATH.replace("</tool_call>", "<arg_value>b</arg_value></tool_call>"), FAILED),
        ("qwen3-xml", qwen("write", {"path": "a", "force": "True"}), BOTH),
        ("qwen3-xml", qwen("write", {"path": "a", "force": True}).replace("</parameter>\n", ""), BOTH),
        ("qwen3-xml", qwen("write", {"path": "a"}).removeprefix("<tool_call>\n"), PATH),
        ("qwen3-xml", qwen("write", {"path": "a"}).replace("</function>", ""), PATH),
        ("qwen3-xml", qwen("write", {"path": "a"}).replace("\n", ""), PATH),
        ("qwen3-xml", qwen("write", {"tags": "['a', None]"}), ("", [("write", {"tags": ["a", None]})])),
        ("qwen3-xml", qwen("write", {"tags": "{1j}"}), ("", [("write", {"tags": "{1j}"})])),
        ("qwen3-xml", qwen("no name", {"path": "a"}), FAILED),
        ("glm", glm("write", {"path": "a", "force": True}).replace("</arg_value>", ""), BOTH),
        ("glm", '<tool_call>write\n{"path": "a"}</tool_call>', PATH),
        ("glm", "<tool_call>write<arg_key>path</arg_key></tool_call>", FAILED),
    ],
)
def test_damage_is_repaired_only_where_it_has_one_reading(family, reply, expected):
    assert read(family, reply) == expected


@each_family
def test_random_damage_never_raises_and_reads_the_same_in_pieces(family, spell):
    rng = random.Random(7)
    reply = "Hm.\n" + spell("write", ARGUMENTS) + "\n" + spell("now", {})
    for _ in range(200):
        damaged = reply
        for _ in range(rng.randint(1, 3)):
            at, source = rng.randrange(len(damaged)), rng.randrange(len(reply))
            damaged = (
                damaged[:at] + reply[source : source + rng.randrange(14)] + damaged[at + rng.randrange(14) :]
            )
        assert read_chunks(family, damaged) == read_chunks(family, [damaged]), damaged


def accepts(family, reply, *, strict=False, **setup):
    xgrammar = pytest.importorskip("xgrammar")
    tools = (Tool("write", parameters=TOOLS["write"]), Tool("now", parameters=TOOLS["now"], strict=strict))
    setup = Setup(thinking=False, tools=tools, **setup)
    constraint = constrain(setup, FORMATS[family], lambda tool: tool.name, in_block=False)
    compiled = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_structural_tag(constraint.spec)
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
    return matcher.accept_string(reply) and matcher.is_terminated()


@each_family
def test_the_grammar_takes_what_the_template_writes_and_holds_it_to_the_schema(family, spell):
    call = spell("write", {"path": "a", "text": "  b\n", "count": 3, "force": True, "tags": [1]})
    two = f"{call}\n{spell('now', {})}"
    assert accepts(family, two, must_call=True)
    assert accepts(family, call, must_call=True, parallel_calls=False)
    assert not accepts(family, two, must_call=True, parallel_calls=False)
    unfit = spell("write", {"path": "a", "count": "many"})
    for wrong in ("", "Hello", spell("write", {}), spell("writer", {"path": "a"}), unfit):
        assert not accepts(family, wrong, must_call=True), wrong

    for free in ("Hello", f"Hello\n{two}", unfit, spell("write", {}), spell("write", {"-i": True})):
        assert accepts(family, free, strict=True), free
    assert not accepts(family, spell("writer", {}), strict=True)
