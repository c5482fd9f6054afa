"""Each tool, item and block of the SDKs reaches the prompt, is refused by name, or is listed as ignored.

The samples are made from the SDKs' request types, so a type that a new SDK adds fails here until it is read.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, Required, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from gateway.api.responses.options import RefersToStored
from gateway.conversation.turns import Defaults
from gateway.errors import RequestError
from tests.prompt.support import CHAT, MESSAGES, REQUESTS, RESPONSES, TEMPLATES, request

DOCS = (Path(__file__).parents[2] / "docs" / "prompts.md").read_text(encoding="utf-8")
API_NAMES = {CHAT: "Chat Completions", MESSAGES: "Messages", RESPONSES: "Responses"}
TEXT = "SAMPLE"
HELLO = {"role": "user", "content": "Hello"}
# The keys under which a type holds further items, blocks or tools.
NESTED = ("content", "output", "summary", "tool_calls", "tools", "tool_changes")
# What a sample needs beyond its required keys, to have an effect.
EXTRA = {
    "compaction": {"content": TEXT},
    "configuration_update": {"reasoning": {"effort": "low"}},
    "tool_search": {"execution": "client"},
}


def members(hint):
    """The plain types of which a hint is a union."""
    if get_origin(hint) in (Annotated, Required):
        return members(get_args(hint)[0])
    if get_origin(hint) in (None, Literal, list, dict, Iterable, Sequence) or not get_args(hint):
        return [hint]
    return [member for each in get_args(hint) for member in members(each)]


def listed_types(hint):
    lists = [each for each in members(hint) if get_origin(each) in (list, Iterable, Sequence)]
    return [kind for each in lists for kind in members(get_args(each)[0]) if is_typeddict(kind)]


def sample(hint):
    hint = members(hint)[0]
    if get_origin(hint) is Literal:
        return get_args(hint)[0]
    if is_typeddict(hint):
        hints = get_type_hints(hint, include_extras=True)
        return {
            key: sample(each)
            for key, each in hints.items()
            if get_origin(each) is Required or key in ("type", "content", "name")
        }
    if get_origin(hint) in (list, Iterable, Sequence):
        return [sample(get_args(hint)[0])]
    return {str: TEXT, int: 1, float: 1, bool: True}.get(hint, {"type": "object"})


def samples(kind):
    """For each spelling of this type: its name, a sample, and None. Then the same of each type inside it,
    with what the outer one is when it lacks the inner."""
    hints, plain = get_type_hints(kind), sample(kind)
    tag = "type" if "type" in hints else "role"
    spellings = get_args(members(hints[tag])[0]) if tag in hints else ()
    for name in spellings:
        yield name, plain | {tag: name} | EXTRA.get(name, {}), None
    for key in NESTED:
        for inner in listed_types(hints.get(key)):
            for name, value, without in samples(inner):
                bare = plain | {other: [] for other in NESTED if isinstance(plain.get(other), list)}
                outer = [bare | {key: [each] if each else []} for each in (value, without)]
                yield f"{spellings[0]}/{name}", *outer


def cases():
    for path, params in [
        (CHAT, chat.CompletionCreateParamsBase),
        (RESPONSES, responses.ResponseCreateParamsBase),
        (MESSAGES, messages.MessageCreateParamsBase),
        (MESSAGES, beta_messages.MessageCreateParamsBase),
    ]:
        hints = get_type_hints(params)
        for field in (REQUESTS[path].items_field, "tools"):
            for kind in listed_types(hints[field]):
                for name, value, without in samples(kind):
                    yield path, field, name, value, without


def documented(path, column):
    section = DOCS.partition("## Ignored and refused types")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith(f"| {API_NAMES[path]}")]
    return {name for row in rows for name in re.findall(r"`(\w+)`", row[column])}


def outcome(path, field, value):
    """The prompt, and the types that were unknown."""
    # A deferred tool gives the blocks that load one something to load.
    tools = (
        [{"type": "function", "name": "f"}] if path != MESSAGES else [{"name": TEXT, "defer_loading": True}]
    )
    body = {REQUESTS[path].items_field: [HELLO], "tools": tools}
    body[field] += [value] if value else []
    body[REQUESTS[path].items_field].append(HELLO)
    asked = request(path, body)
    return TEMPLATES["v41"].render(
        asked.conversation(Defaults(True, messages_thinking=True))
    ).text(), asked.unknown_types


def fault(path, field, name, value, without):
    # Anthropic's tools have the date of their version in their type.
    names = {re.sub(r"_\d{8}$", "", each) for each in name.split("/")}
    try:
        prompt, unknown = outcome(path, field, value)
    except RefersToStored:  # the stored item takes its place
        return None if name == "item_reference" else "taken for a reference"
    except RequestError as error:
        if any(each in str(error) for each in names & documented(path, 3)):
            return None
        return f"refused, but not by a name in the docs: {error}"
    if unknown:
        return f"unknown: {unknown}"
    if prompt == outcome(path, field, without)[0] and not names & documented(path, 2):
        return "leaves no trace in the prompt, and is not in the docs' table"
    return None


# The SDK has one union of blocks for both roles, though Anthropic's API refuses these.
MISPLACED = {"user/thinking", "user/tool_use", "assistant/tool_result"}


def test_every_type_reaches_the_prompt_is_refused_by_name_or_is_listed_as_ignored():
    found = [case for case in cases() if "/".join(case[2].split("/")[:2]) not in MISPLACED]
    assert {"user/tool_result/search_result", "additional_tools/namespace/custom"} < {
        case[2] for case in found
    }
    assert {f"{case[0]} {case[2]}": problem for case in found if (problem := fault(*case))} == {}


def test_call_that_an_sdk_adds_to_chat_would_be_caught():
    reply = {"role": "assistant", "tool_calls": [{"id": "1", "type": "hologram", "hologram": {"name": "f"}}]}
    assert fault(CHAT, "messages", "assistant/hologram", reply, None) == "unknown: ['hologram']"


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("place", ["tool", "block"])
def test_type_that_an_sdk_adds_would_be_caught(path, place):
    new = {"type": "hologram"}
    field, value = (
        ("tools", new) if place == "tool" else (REQUESTS[path].items_field, HELLO | {"content": [new]})
    )
    assert fault(path, field, "hologram", value, None) == "unknown: ['hologram']"
