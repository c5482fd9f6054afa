import random
from pathlib import Path

import pytest

from gateway.generation.loops import CHECK_EVERY_TOKENS, WINDOW_TOKENS, is_looping


def first_found(ids):
    return next((end for end in range(0, len(ids), CHECK_EVERY_TOKENS) if is_looping(ids, end)), None)


def noise(count, seed=0, kinds=100_000):
    return random.Random(seed).choices(range(kinds), k=count)


@pytest.mark.parametrize("period", [1, 7, 32, 300, 2000, 5000])
def test_loop_is_found_after_a_whole_window_of_it_and_no_sooner(period):
    found = first_found(noise(3000) + noise(period, seed=1) * (30_000 // period))
    assert WINDOW_TOKENS <= found - 3000 <= 3 * max(period, 32) + WINDOW_TOKENS + CHECK_EVERY_TOKENS + 32


@pytest.mark.parametrize(
    "ids",
    [noise(3000) * 3, noise(3000) + [5] * 1800 + noise(3000, seed=1), noise(30_000, kinds=2)],
    ids=["a draft copied twice", "a short run", "a table of bits"],
)
def test_repetition_with_a_purpose_is_no_loop(ids):
    assert first_found(ids) is None


def test_source_code_and_a_list_that_counts_up_are_no_loop(v4_reference):
    files = sorted(Path(__file__).parents[2].glob("gateway/api/**/*.py"))
    steps = "".join(f"Line {number} of the file is the same as in the other one.\n" for number in range(2000))
    for text in ("".join(file.read_text() for file in files), steps):
        assert first_found(v4_reference.encode(text).ids) is None
