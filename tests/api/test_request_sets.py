"""Requests that are kept outside the project: those of agents and other clients, and of bug reports.

REQUEST_SETS names a folder with `agents/*.json`, `clients.jsonl` and `edge-cases.jsonl`. Without it these
tests are skipped.
"""

import json
import os
from pathlib import Path

import httpx
import pytest

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder

FOLDER = Path(os.environ.get("REQUEST_SETS", "/nonexistent"))
CAPTURES = sorted(FOLDER.glob("agents/*.json"))


def cases(name):
    return [json.loads(line) for path in FOLDER.glob(name) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def v41_http():
    with (
        serve("--model", v4_folder("v41"), "--engine", "sim") as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client


def replay(http, path, suffix=""):
    capture = json.loads(path.read_text())
    headers = {
        name: value
        for name, value in capture["headers"].items()
        if name.lower() not in ("host", "content-length")
    }
    route, mark, query = capture["path"].partition("?")
    return http.request(
        capture["method"], route + suffix + mark + query, json=capture["body"], headers=headers
    )


@pytest.mark.parametrize("case", cases("edge-cases.jsonl"), ids=lambda case: case["id"])
def test_edge_case_gets_its_answer(v4_http, case):
    response = v4_http.post(case["path"], content=case.get("raw_body") or json.dumps(case["body"]))
    assert response.status_code in case["expect"]["status"]
    if response.is_error:
        assert case["expect"].get("message_has", "") in response.json()["error"]["message"]
        assert len(response.content) < 500


@pytest.mark.parametrize("case", cases("clients.jsonl"), ids=lambda case: case["id"])
def test_other_clients_request_gets_its_answer(v41_http, case):
    response, expect = v41_http.post(case["path"], json=case["body"]), case["expect"]
    assert response.status_code in expect["status"]
    if response.is_error:
        assert expect.get("message_has", "") in response.json()["error"]["message"]
    elif "prompt_has" in expect:
        assert expect["prompt_has"] in response.json()["prompt"]
    else:
        assert expect.get("body_has", "") in response.text


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_captured_request_is_answered(v4_gateway, v4_http, path):
    response = replay(v4_http, path)
    assert response.status_code == 200
    assert "error" not in v4_gateway.record(response.headers["x-request-id"])


@pytest.mark.parametrize(
    "second", [path for path in CAPTURES if "turn2" in path.stem], ids=lambda path: path.stem
)
def test_second_turn_extends_the_first(v4_http, second):
    first = second.with_stem(second.stem.replace("turn2", "turn1"))
    before, after = (replay(v4_http, path, "/render").json()["token_ids"] for path in (first, second))
    assert len(after) > len(before) and after[: len(before)] == before
