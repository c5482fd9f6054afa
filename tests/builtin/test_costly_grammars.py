"""Grammars that crash xgrammar or keep it busy for minutes, on a real engine with DeepSeek's vocabulary."""

import json
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from loadtest.prefill.seeded import TINY, save_checkpoint, seeded_v4
from loadtest.servers import serve, wait_until
from tests.operations.support import alive, bearer, connection, head

SLOW_TO_MASK = "((.?){100}){100}"
SLOW_TO_COMPILE = r"^(\w+\s?){1,100}$"
TOO_DEEP = "(" * 100_000 + "a" + ")" * 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_checkpoint(seeded_v4(TINY), tmp_path_factory.mktemp("v4"))
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text('[keys.ann]\nkey = "sk-ann"\n[keys.bob]\nkey = "sk-bob"\n')
    with serve(
        "--model", folder, "--dtype", "float32", "--cache-tokens", 4096, "--api-keys-file", keys
    ) as it:
        yield it
        assert "Traceback" not in it.log()


def post(server, path, body):
    return httpx.post(server.url + path, json=body, headers=bearer("sk-bob"), timeout=300)


def generating(**params):
    return {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 8, **params}}


def assert_serves(server, constant):
    reply = post(server, "/generate", generating(json_schema=json.dumps({"const": constant})))
    assert reply.json()["text"] == str(constant)


def string(pattern):
    return {"type": "string", "pattern": pattern}


def grammar_processes(server):
    found = set()
    for each in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "scheduler_bridge.grammars.helper" in each.cmdline():
                found.add(each)
    return found


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"regex": SLOW_TO_MASK}, "regex cannot be enforced: it needs more than 1 s"),
        ({"regex": r"a[^\s\S]"}, "regex"),
        ({"json_schema": json.dumps(string(TOO_DEEP))}, "json_schema cannot be enforced: it is too deep"),
    ],
    ids=["slow to mask", "matches nothing", "100,000 nested groups"],
)
def test_a_grammar_past_its_budget_is_a_400_that_names_the_field(server, params, words):
    refused = post(server, "/generate", generating(**params))
    assert refused.status_code == 400 and words in refused.text, refused.text
    assert_serves(server, 7)


@pytest.mark.parametrize("bad", [{"$ref": "#/nowhere"}, string(SLOW_TO_MASK)], ids=["wrong", "costly"])
def test_the_400_names_the_tool(server, bad):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": {"a": schema}}}}
        for name, schema in (("first", {"type": "integer"}), ("culprit", bad), ("last", {"type": "null"}))
    ]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "required"}
    refused = post(server, "/v1/chat/completions", body)
    assert refused.status_code == 400
    assert "culprit" in refused.text and "first" not in refused.text and "last" not in refused.text


def test_one_keys_slow_compiles_leave_room_for_others_and_end_with_their_clients(server):
    assert_serves(server, 1)
    before = grammar_processes(server)
    with ExitStack() as stack:
        for number in range(5):
            body = json.dumps(generating(json_schema=json.dumps(string(SLOW_TO_COMPILE + "a" * number))))
            request = head(len(body), "/generate", "Authorization: Bearer sk-ann\r\n") + body.encode()
            stack.enter_context(connection(server, request))
        wait_until(lambda: len(grammar_processes(server) - before) >= 2)
        assert_serves(server, 2)
        assert server.metric("forebay_requests_in_flight", "sk-bob") >= 5
    wait_until(lambda: len(grammar_processes(server) - before) == 1, timeout_s=15)  # what serves the 2


def test_killed_grammar_processes_are_replaced(server):
    assert_serves(server, 3)
    for each in (processes := grammar_processes(server)):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    wait_until(lambda: not alive(processes))
    assert_serves(server, 3)
    assert_serves(server, 4)
