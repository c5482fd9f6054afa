"""SGLang and vLLM with two data-parallel ranks."""

import pytest

from loadtest.servers import wait_until
from tests.conformance.deployment import (
    ATTACHED,
    CACHE_TOKENS,
    EMBEDDED,
    assert_a_death_is_noticed,
    deploy,
    prompt,
)
from tests.conformance.models import babbler


@pytest.fixture(scope="module", params=EMBEDDED + ATTACHED)
def parallel(request):
    with deploy(request.param, babbler(), "--dialect", "v4", ranks=2, needs="scheduling") as deployment:
        yield deployment


def test_both_ranks_and_their_caches_are_reported(parallel):
    assert parallel.report()["ranks"] == len(parallel.rank_processes()) == 2
    wait_until(lambda: parallel.report()["cache_capacity_tokens"] == pytest.approx(2 * CACHE_TOKENS, rel=0.1))


def test_a_prompt_returns_to_the_rank_that_holds_it(parallel):
    ids = prompt(2000, "returns")
    hits = [parallel.generate(ids)["meta_info"]["cached_tokens"] > 1500 for _ in range(4)]
    assert hits == [False, True, True, True]


# Last, because it ends the deployment.
def test_one_ranks_death_ends_every_stream_and_the_scheduler(parallel):
    with parallel.long_stream(prompt(8, "a")) as first, parallel.long_stream(prompt(8, "b")) as second:
        assert_a_death_is_noticed(parallel, parallel.rank_processes()[-1], [first, second])
