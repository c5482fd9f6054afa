"""Reads a reply's events as a client would, checking the promises that every event stream keeps."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from gateway.reply.events import CallArguments, CallEnd, CallStart, Text, Thought
from gateway.reply.merging import merged
from gateway.reply.parser import Parser

TOOLS = frozenset({"write", "clock"})


@dataclass
class Outcome:
    events: list
    malformed: int = 0
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    unfinished: tuple | None = None  # (name, the text of its arguments)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def collect(results, malformed=0):
    for result in results:
        assert all(type(a) is not type(b) for a, b in pairwise(result))
        assert all(getattr(event, "text", "x") for event in result)
    outcome = Outcome(merged([event for result in results for event in result]), malformed)
    for event in outcome.events:
        assert (outcome.unfinished is not None) == isinstance(event, CallArguments | CallEnd)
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
    return outcome


def new_parser(**options):
    return Parser(**{"in_reasoning": False, "in_block": False, "tools": TOOLS} | options)


def parse(chunks, **options):
    parser = new_parser(**options)
    results = [*map(parser.feed, chunks), parser.finish()]
    return collect(results, parser.malformed)


def parse_every_way(text, **options):
    """Whole, by character, and cut in two at every position."""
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
