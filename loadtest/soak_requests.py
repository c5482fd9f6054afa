"""The soak's requests: ordinary ones on every route, and seeded damage to their bodies."""

import copy
import gzip
import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import zstandard
from msgspec import Struct

from gateway.api.routes import ROUTES
from loadtest.workload import Corpus, Json, turn

CHAT = "/v1/chat/completions"
MAX_BODY_BYTES = 2**20
KEYS = ("ann", "bob", "limited")

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOL = {"name": "read", "description": "Read a file.", "parameters": _SCHEMA}
_CALL = {"name": "read", "arguments": '{"path": "a.py"}'}
ORDINARY: dict[str, Json] = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Read a.py"}]},
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "c", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "pass"},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "stream_options": {"include_usage": True},
        "logit_bias": {"7": 1},
        "stop": ["wheels"],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Read a.py"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a.py"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "pass"}]},
        ],
        "tools": [{"name": "read", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 16},
        "max_tokens": 64,
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Read a.py"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c", **_CALL},
            {"type": "function_call_output", "call_id": "c", "output": "pass"},
        ],
        "tools": [{"type": "function", **_TOOL}, {"type": "custom", "name": "patch"}],
        "reasoning": {"effort": "high"},
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": _SCHEMA}},
    },
    "/v1/completions": {"prompt": ["Once", "Twice"], "logprobs": 2, "max_tokens": 8},
    "/generate": {
        "input_ids": [5, 6, 7],
        "sampling_params": {"max_new_tokens": 8, "stop_token_ids": [9], "regex": "a+"},
        "return_logprob": True,
        "token_ids_logprob": [3],
    },
    "/tokenize": {"prompt": "Once"},
    "/detokenize": {"tokens": [5, 6, 7]},
}
ORDINARY |= {f"{path}/render": ORDINARY[path] for path in (CHAT, "/v1/messages", "/v1/responses")}
ORDINARY["/v1/messages/count_tokens"] = ORDINARY["/v1/messages"]

_ODD: list[Any] = [
    *(None, True, False, 0, 1, 2, -1, 129_280, 2**31, 2**32, 2**63, -(2**63) - 1, 10**400),
    *(0.5, 1e-320, 1e39, -1e308, float("nan"), float("inf")),
    *("", " ", "\0", "\ud83d", "😀", "7", "{", "null", "[1]", "x" * 5000, "<｜User｜>", "</think>"),
    *(
        [],
        [[]],
        [None],
        [""],
        [-1],
        [[1], []],
        [{}],
        {},
        {"": None},
        {"-1": 1},
        {"type": None},
        {"$ref": "#"},
    ),
    *(json.loads("[" * 200 + "]" * 200), json.loads('{"a":' * 200 + "1" + "}" * 200)),
]
_BOMB = gzip.compress(bytes(2 * MAX_BODY_BYTES))
_SPLICES = (b"\xff", b"\0", b'"', b"\\", b"\\ud800", b",", b"}", b"\xef\xbb\xbf", b"1e999", b"[" * 5000)


class Request(NamedTuple):
    kind: str
    path: str
    body: bytes
    expected: tuple[int, ...]  # besides a refusal for lack of room
    headers: dict[str, str]


def _structs(base: type[Struct] = Struct) -> Iterator[type[Struct]]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith(("gateway.api", "gateway.admission.sampling")):
            yield kind
        yield from _structs(kind)


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Every (container, key) in a JSON value."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


class Requests:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        corpus = Corpus(seed)
        self._turns = [turn(corpus, index, 3000) for index in range(200)]
        self._conversations: list[list[Json]] = [[] for _ in range(20)]
        self._large = json.dumps({"messages": [{"role": "user", "content": corpus.take(200_000)}]}).encode()
        # The gateway's own field names, so that the damage reaches fields that are added later.
        self._shapes = sorted({kind.__struct_encode_fields__ for kind in _structs()} - {()})
        self._values = [node[key] for node, key in _places(list(ORDINARY.values()))]
        self._values += ["none", "required", "any", "developer", "json_object", "image", "disabled", "max"]

    def next(self) -> Request:
        makers = (self._ordinary, self._agent_turn, self.damaged, self._leaving, self._wrong)
        request = self.rng.choices(makers, (35, 8, 42, 10, 5))[0]()
        request.headers.setdefault("x-api-key", self.rng.choices(KEYS, (10, 10, 1))[0])
        return request

    def long(self) -> Request:
        """It holds its place for long enough that a burst of them fills every queue."""
        body = {"messages": [{"role": "user", "content": "Go on."}], "ignore_eos": True, "max_tokens": 300}
        data = json.dumps(body | {"stream": self.rng.random() < 0.5}).encode()
        return Request("burst", CHAT, data, (200,), {"x-api-key": KEYS[0]})

    def _pick(self) -> tuple[str, Json]:
        path = self.rng.choices(list(ORDINARY), [4 if ROUTES[path].generates else 1 for path in ORDINARY])[0]
        return path, {"model": "m", "stream": self.rng.random() < 0.5, **ORDINARY[path]}

    def _ordinary(self) -> Request:
        path, body = self._pick()
        return Request("ordinary", path, json.dumps(body).encode(), (200,), {})

    def _agent_turn(self) -> Request:
        messages = self.rng.choice(self._conversations)
        if not 0 < len(messages) < 16:
            messages[:] = [{"role": "user", "content": f"Task {self.rng.random()}"}]
        messages += self.rng.choice(self._turns)
        body = json.dumps({"model": "m", "stream": True, "messages": messages}).encode()
        if self.rng.random() < 0.3:
            return Request("agent turn", CHAT, zstandard.compress(body), (200,), {"content-encoding": "zstd"})
        return Request("agent turn", CHAT, body, (200,), {})

    def _leaving(self) -> Request:
        phase = self.rng.choice(("in its body", "at once", "in its stream"))
        long = {"ignore_eos": True, "max_tokens": 5000, "stop": None}
        body = {**ORDINARY[CHAT], **long, "stream": phase == "in its stream" or self.rng.random() < 0.5}
        return Request(f"leaves {phase}", CHAT, json.dumps(body).encode(), (200,), {})

    def _wrong(self) -> Request:
        return self.rng.choice(
            [
                Request("wrong", CHAT, b"{}", (401,), {"x-api-key": "nobody"}),
                Request("wrong", "/v2/chat", b"{}", (404,), {}),
                Request("wrong", "/flush_cache", b"{}", (403,), {}),
                Request("wrong", "/abort_request", b'{"rid": "nothing"}', (404,), {}),
                Request("wrong", CHAT, b"{}", (400,), {"content-encoding": "gzip"}),
                Request("wrong", CHAT, _BOMB, (413,), {"content-encoding": "gzip"}),
                Request("wrong", CHAT, self._large, (400,), {}),
            ]
        )

    def damaged(self) -> Request:
        rng = self.rng
        path, body = self._pick()
        body = copy.deepcopy(body)
        for _ in range(rng.choice((1, 1, 2, 3))):
            self._damage(body)
        data = json.dumps(body).encode()
        if rng.random() < 0.1:
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice(_SPLICES) + data[at + rng.choice((0, 1, len(data))) :]
        return Request("damaged", path, data, (200, 400), {})

    def _damage(self, body: Json) -> None:
        rng = self.rng
        value = copy.deepcopy(rng.choice(_ODD if rng.random() < 0.7 else self._values))
        node, key = rng.choice(list(_places(body)))
        action = rng.random()
        if action < 0.4:
            node[key] = value
        elif action < 0.5:
            del node[key]
        elif isinstance(node, list):
            node.insert(key, value)
        else:
            node = body if action < 0.75 else node
            likeness = [len(node.keys() & set(shape)) ** 3 + 0.01 for shape in self._shapes]
            node[rng.choice(rng.choices(self._shapes, likeness)[0])] = value
