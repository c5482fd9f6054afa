"""The reply parser, in each format: any chunking gives the same events, and arguments are a JSON object.

An input is a byte that picks the format, a byte of options, and the reply.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from gateway.formats.choosing import FORMATS
from gateway.formats.dsml import DsmlScanner
from gateway.reply.events import CallArguments, CallEnd, CallStart, Event
from gateway.reply.marks import DSML, STAND_INS
from gateway.reply.merging import merged
from gateway.reply.parser import Parser
from gateway.reply.tags import Scanner, Schemas
from loadtest.fuzz.target import Target, chance_of, in_chunks, vectors

SCANNERS: dict[str, Callable[[Schemas], Scanner]] = {"dsml": DsmlScanner}
SCANNERS |= {name: each.scanner for name, each in FORMATS.items()}
OPTIONS = ("in_reasoning", "in_block", "may_open_reasoning", "answer_is_json", "is_cut")
CASES = vectors("replies", "damaged-replies")
FUNCTIONS = [tool.get("function", tool) for case in CASES for tool in case["tools"]]
TOOLS = {each["name"]: each.get("parameters") or {} for each in FUNCTIONS}
WORDS = (
    *STAND_INS,
    *[f"<{slash}{DSML}{tag}>" for slash in ("", "/") for tag in ("tool_calls", "invoke", "parameter")],
    *[f"<{slash}{tag}>" for slash in ("", "/") for tag in ("tool_call", "arg_key", "arg_value")],
    *(f'<{DSML}invoke name="view">', f'<{DSML}parameter name="start" string="false">'),
    *("<function=view>", "</function>", "<parameter=start>", "</parameter>", '"name":', '"arguments":'),
    *("\\ud83d", "\\ude00", '\\"', "1e999", "NaN", "True", "```json", "😀", "\u2028", "\r\n", "\n\n"),
)


def check(data: bytes) -> None:
    if len(data) < 2:
        return
    scanner = list(SCANNERS.values())[data[0] % len(SCANNERS)]
    options = {name: bool(data[1] >> bit & 1) for bit, name in enumerate(OPTIONS)}
    by_model, text = not options.pop("is_cut"), data[2:].decode(errors="replace")
    for mark, stand_in in STAND_INS.items():
        text = text.replace(mark, stand_in)

    def read(chunks: Iterable[str]) -> tuple[list[Event], bool, object]:
        parser = Parser(scanner, TOOLS, **options)
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        return merged(events + parser.finish(by_model=by_model)), parser.ended_in_call, parser.repairs

    whole = read([text])
    _check_events(whole[0], ended_in_call=whole[1])
    chunks = in_chunks(text, chance_of(data))
    assert (chunked := read(chunks)) == whole, f"{chunks!a} gives\n{chunked!a}, and whole\n{whole!a}"


def _check_events(events: list[Event], *, ended_in_call: bool) -> None:
    arguments = None  # of the open call
    for event in events:
        assert (arguments is not None) == isinstance(event, CallArguments | CallEnd), events
        assert getattr(event, "text", "x").encode()  # neither empty nor with a stand-in
        match event:
            case CallStart(name):
                name.encode()
                arguments = ""
            case CallArguments(text):
                arguments = text
            case CallEnd():
                assert isinstance(orjson.loads(arguments or ""), dict)
                arguments = None
    assert arguments is None or ended_in_call


def _spelt(name: str, arguments: dict[str, Any]) -> dict[str, str]:
    """One call in each of the formats that the vectors lack."""
    plain = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in plain.items())
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in plain.items())
    return {
        "hermes": f"\n{json.dumps({'name': name, 'arguments': arguments})}\n",
        "qwen3-xml": f"\n<function={name}>\n{lines}</function>\n",
        "glm": name + pairs,
    }


def seeds() -> Iterator[bytes]:
    for case in CASES:
        yield bytes([0, case["thinking"]]) + case["text"].encode()
        for call in case["expect"]["calls"][:1]:
            for name, text in _spelt(call["name"], call["arguments"]).items():
                reply = f"<think>Hm.</think>On it.\n<tool_call>{text}</tool_call>"
                yield bytes([list(SCANNERS).index(name), 4]) + reply.encode()


TARGET = Target(check, seeds, WORDS)
