"""These tests take minutes, so they run only through `scripts/test-evals`, which sets LM_EVAL."""

import os
from pathlib import Path

import pytest

from loadtest.servers import serve
from tests.conformance.models import SMALL_MODEL

collect_ignore_glob = [] if "LM_EVAL" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session")
def small():
    with serve("--model", SMALL_MODEL, "--cache-tokens", 8192, env={"OMP_NUM_THREADS": "1"}) as server:
        yield server


@pytest.fixture(scope="session")
def questions():
    """Six model-written questions in GSM8K's form."""
    return Path(__file__).with_name("questions.jsonl")
