"""Sets of requests that are kept outside the project: agents' captures, and other servers' bug reports.

REQUEST_SETS names a folder with `agents/*.json` and `edge-cases.jsonl`. Without it these tests are skipped.
"""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("REQUEST_SETS", "/nonexistent"))
CAPTURES = sorted(FOLDER.glob("agents/*.json"))
EDGE_CASES = [
    json.loads(line) for path in FOLDER.glob("edge-cases.jsonl") for line in path.read_text().splitlines()
]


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


@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case["id"])
def test_edge_case_gets_its_answer(v4_http, case):
    response = v4_http.post(case["path"], content=case.get("raw_body") or json.dumps(case["body"]))
    assert response.status_code in case["expect"]["status"]
    if response.is_error:
        assert case["expect"].get("message_has", "") in response.json()["error"]["message"]
        assert len(response.content) < 500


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
