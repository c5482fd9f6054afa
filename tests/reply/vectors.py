"""Replies of DeepSeek's models, sound and damaged, with the right reading of each."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "vectors"
CASES = [
    json.loads(line)
    for name in ("replies.jsonl", "damaged-replies.jsonl")
    for line in (FOLDER / name).read_text(encoding="utf-8").splitlines()
]


def is_cut_by_the_limit(case):
    """The model ended the others itself."""
    return case["thinking"] and "</think>" not in case["text"] and not case["expect"]["calls"]
