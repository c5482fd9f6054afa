import json
from pathlib import Path

import pytest

from tests.prompt.support import render

VECTORS = Path(__file__).parent.parent / "vectors" / "golden.jsonl"
CASES = [json.loads(line) for line in VECTORS.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_prompt_is_the_one_the_references_write(case):
    assert render(case["dialect"], case["path"], case["body"]).text() == case["prompt"]
