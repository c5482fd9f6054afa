"""Reads a reply's events as a client would, checking the promises that every event stream keeps."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from gateway.formats.dsml import DsmlScanner
from gateway.reply.events import CallArguments, CallEnd, CallStart, Text, Thought
from gateway.reply.marks import STAND_INS
from gateway.reply.merging import merged
from gateway.reply.parser import Parser

TOOLS = {"write": {"properties": {"a": {"type": "string"}, "b": {}}}, "clock": {"type": "object"}}


@dataclass
class Outcome:
    events: list
    malformed: int = 0
    repairs: list = field(default_factory=list)
    failed: bool = False
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    unfinished: tuple | None = None  # (name, the text of its arguments)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def collect(results, parser=None):
    for result in results:
        assert all(type(a) is not type(b) for a, b in pairwise(result))
        assert all(getattr(event, "text", "x") for event in result)
    outcome = Outcome(merged([event for result in results for event in result]))
    if parser:
        outcome.malformed, outcome.repairs, outcome.failed = (
            parser.malformed,
            parser.repairs,
            parser.ended_in_call,
        )
    for event in outcome.events:
        assert (outcome.unfinished is not None) == isinstance(event, CallArguments | CallEnd)
        getattr(event, "text", "").encode()  # no stand-in is left
        match event:
            case Thought(text):
                assert not outcome.content and not outcome.calls
                outcome.reasoning += text
            case Text(text):
                outcome.content += text
            case CallStart(name):
                outcome.unfinished = (name, "")
            case CallArguments(text):
                outcome.unfinished = (outcome.unfinished[0], text)
            case CallEnd():
                name, text = outcome.unfinished
                arguments = json.loads(text, parse_constant=refuse)
                assert isinstance(arguments, dict)
                json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
                outcome.calls.append((name, arguments))
                outcome.unfinished = None
    assert not parser or outcome.failed or outcome.unfinished is None
    return outcome


def marked(text):
    """As if the model wrote every mark as its own token."""
    for mark, stand_in in STAND_INS.items():
        text = text.replace(mark, stand_in)
    return text


def new_parser(scanner=DsmlScanner, tools=TOOLS, **options):
    return Parser(scanner, tools, **options)


def parse(chunks, by_model=True, **options):
    parser = new_parser(**options)
    results = [*(parser.feed(marked(chunk)) for chunk in chunks), parser.finish(by_model=by_model)]
    return collect(results, parser)


def parse_every_way(text, **options):
    """Whole, by character, and cut in two at every position."""
    text = marked(text)
    whole = parse([text], **options)
    assert parse(text, **options) == whole
    for at in range(len(text) + 1):
        assert parse([text[:at], text[at:]], **options) == whole, at
    return whole


def parameter(name, value, string="true"):
    return f'<｜DSML｜parameter name="{name}" string="{string}">{value}</｜DSML｜parameter>\n'


def call(body, name="write"):
    return f'<｜DSML｜invoke name="{name}">\n{body}</｜DSML｜invoke>\n'


def block(*calls):
    return f"\n\n<｜DSML｜tool_calls>\n{''.join(calls)}</｜DSML｜tool_calls>"
