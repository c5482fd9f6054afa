"""The heads that each key has sent lately, so that a conversation's first turn resumes too.

A head is a prompt's system text and tools. An agent opens every conversation and subagent with the same
one, and it is most of their first turn. Two things are kept, because they are needed at different times:

- a list of tools, found by its bytes, which spares every turn the decoding of its schemas;
- a head's ids, found by what it is rendered from. So it does not matter where an API puts the system
  text, or what else changes around it in the body.

A digest says where to look, and the bytes are then compared. No key sees what another has sent.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from gateway.admission.values import TOOLS_LIMIT, check_part
from gateway.conversation.request import ConversationRequest
from gateway.conversation.turns import Defaults, Setup, Tool
from gateway.errors import InvalidRequest
from scheduler_bridge.protocol import Ids

MAX_TOOLS = 16_384
MIN_TOOLS_BYTES = 1024  # a shorter list is decoded faster than it is looked up
# What Python spends on decoded tools: on each byte of JSON at most, and on each object, array or member.
TOOLS_BYTES_PER_BYTE, TOOLS_BYTES_PER_VALUE = 4, 200
ITEM_BYTES = 400


def read_setup(request: ConversationRequest, defaults: Defaults) -> tuple[Setup, bytes]:
    """With its JSON, by which setups are compared: `==` takes 1 for true, and ignores the order of keys."""
    setup = request.setup(defaults, _read_tools(request))
    return setup, msgspec.json.encode(setup)


def _read_tools(request: ConversationRequest) -> tuple[Tool, ...]:
    check_part(request.tools_json(), "tools", TOOLS_LIMIT)
    tools = request.read_tools()
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"tools: {len(tools)} tools; at most {MAX_TOOLS}")
    return tools


class _Tools(NamedTuple):
    decoded: tuple[Tool, ...]
    encoded: msgspec.Raw  # as they stand in a setup's JSON
    unknown_types: tuple[str, ...]


class _Stored(NamedTuple):
    source: bytes
    value: _Tools | Ids
    size: int


class Heads:
    """Bounded in bytes; the least recently used go first. Used from any thread.

    `scope` names the key, the API and the tokenizer's path.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._items: OrderedDict[tuple[str, str, int], _Stored] = OrderedDict()
        self._lock = threading.Lock()

    def read_setup(self, scope: str, request: ConversationRequest, defaults: Defaults) -> tuple[Setup, bytes]:
        """As the function `read_setup`, but tools are decoded and encoded only if their bytes are new."""
        json = request.tools_json()
        if len(json) < MIN_TOOLS_BYTES:
            return read_setup(request, defaults)
        if not isinstance(tools := self._get(scope, "tools", json), _Tools):
            decoded = _read_tools(request)
            tools = _Tools(decoded, msgspec.Raw(msgspec.json.encode(decoded)), tuple(request.unknown_types))
            values = sum(map(json.count, b",[{"))
            size = len(json) * TOOLS_BYTES_PER_BYTE + values * TOOLS_BYTES_PER_VALUE + len(tools.encoded)
            self._put(scope, "tools", json, tools, size)
        for kind in tools.unknown_types:
            request.unknown_types.note(kind)
        setup = request.setup(defaults, tools.decoded)
        shows_all = setup.tools is tools.decoded  # `tool_choice` may have left some out
        return setup, msgspec.json.encode(replace(setup, tools=tools.encoded) if shows_all else setup)

    def ids(self, scope: str, source: bytes) -> Ids | None:
        """`source` spells all that the head is rendered from."""
        ids = self._get(scope, "ids", source)
        return None if isinstance(ids, _Tools) else ids

    def add_ids(self, scope: str, source: bytes, ids: Ids) -> None:
        self._put(scope, "ids", source, ids.copy(), ids.nbytes)  # a view would hold the whole prompt

    def _get(self, scope: str, kind: str, source: bytes) -> _Tools | Ids | None:
        key = scope, kind, xxh3_64_intdigest(source)
        with self._lock:
            if (item := self._items.get(key)) is None or item.source != source:
                return None
            self._items.move_to_end(key)
            return item.value

    def _put(self, scope: str, kind: str, source: bytes, value: _Tools | Ids, size: int) -> None:
        key, item = (
            (scope, kind, xxh3_64_intdigest(source)),
            _Stored(source, value, size + len(source) + ITEM_BYTES),
        )
        if item.size > self.max_bytes:
            return
        with self._lock:
            if self._items.setdefault(key, item) is item:
                self.used_bytes += item.size
            while self.used_bytes > self.max_bytes:
                self.used_bytes -= self._items.popitem(last=False)[1].size
