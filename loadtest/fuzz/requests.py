"""Request bodies for the targets to start from."""

import json
from collections.abc import Iterator

import msgspec

from gateway.api.chat.request import ChatRequest
from gateway.api.messages.request import MessagesRequest
from gateway.api.responses.request import ResponsesRequest
from gateway.conversation.request import ConversationRequest
from loadtest.fuzz.target import vectors

KINDS: tuple[type[ConversationRequest], ...] = (ChatRequest, MessagesRequest, ResponsesRequest)
WORDS = ("<think>", "</think>", "<｜User｜>", "｜DSML｜", "\\ud83d", "\\u0000", '{"a":', "system", "tool")


def _options() -> dict[str, object]:
    """Every field of every API, for the mutator to graft in. The vectors have few."""
    names = [field.encode_name for kind in KINDS for field in msgspec.structs.fields(kind)]
    tool = {"type": "function", "name": "read", "ignored": {"by": "the gateway"}}
    return dict.fromkeys(names) | {"input": "Hello", "tools": [tool], "metadata": {"run": "7"}}


def seeds() -> Iterator[bytes]:
    bodies = [case["body"] for case in vectors("golden", "golden-clients")]
    bodies.append(_options())
    return iter(dict.fromkeys(json.dumps(body, ensure_ascii=False).encode() for body in bodies))
