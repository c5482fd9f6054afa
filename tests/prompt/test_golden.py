import json
from pathlib import Path

import pytest

from tests.prompt.support import render

VECTORS = sorted((Path(__file__).parent.parent / "vectors").glob("golden*.jsonl"))
CASES = [json.loads(line) for path in VECTORS for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_prompt_is_the_one_the_references_write(case):
    assert render(case["dialect"], case["path"], case["body"]).text() == case["prompt"]
