"""Caches, queues and load. The babbler makes long prompts and replies cheap."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import pytest

from loadtest.servers import wait_until
from tests.conformance.deployment import (
    CACHE_TOKENS,
    CONTEXT_LENGTH,
    ENGINES,
    MAX_RUNNING,
    STEP_TOKENS,
    deploy,
    prompt,
    wait_until_gone,
)
from tests.conformance.models import babbler

LARGEST_BLOCK = 256  # engines reuse whole blocks of a prefix


@pytest.fixture(scope="module", params=ENGINES)
def deployed(request):
    with deploy(request.param, babbler(), "--dialect", "v4", needs="scheduling") as deployment:
        yield deployment


@pytest.fixture
def idle(deployed):
    deployed.wait_for_load(running=0)
    return deployed


def cached_tokens(deployment, ids, **fields):
    return deployment.generate(ids, {"max_new_tokens": 1}, **fields)["meta_info"]["cached_tokens"]


def test_the_reported_limits_are_ones_that_the_engine_serves(idle):
    report = idle.report()
    assert (report["engine"], report["context_length"], report["ranks"]) == (idle.engine, CONTEXT_LENGTH, 1)
    longest = report["max_prompt_tokens"]
    reply = idle.generate(prompt(longest, "limit"), {"max_new_tokens": None, "ignore_eos": True})
    assert len(reply["output_ids"]) == CONTEXT_LENGTH - longest
    assert idle.http.post("/generate", json={"input_ids": prompt(longest + 1, "limit")}).status_code == 400


def test_a_longer_prompt_reuses_its_prefix(idle):
    ids = prompt(700, "prefix")
    assert cached_tokens(idle, ids) == 0
    assert 700 - LARGEST_BLOCK < cached_tokens(idle, ids + prompt(50, "more")) <= 700


def test_a_prefix_is_shared_only_under_the_same_salt(idle):
    ids = prompt(600, "salt")
    hits = [cached_tokens(idle, ids, cache_salt=salt) > 0 for salt in ("red", "blue", None, "red")]
    assert hits == [False, False, False, True]


def test_a_flush_forgets_prefixes(idle):
    ids = prompt(600, "flush")
    assert [cached_tokens(idle, ids) > 0 for _ in range(2)] == [False, True]
    assert idle.http.post("/flush_cache").is_success
    assert cached_tokens(idle, ids) == 0


def test_an_abort_ends_its_own_request_and_no_other(idle):
    sampling = {"max_new_tokens": 3000, "ignore_eos": True}
    body = {"input_ids": prompt(8, "abort"), "sampling_params": sampling, "rid": "r1", "stream": True}
    with ThreadPoolExecutor() as pool, idle.http.stream("POST", "/generate", json=body) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(chunks)
        other = pool.submit(idle.generate, prompt(8, "other"), sampling | {"max_new_tokens": 200}, rid="r10")
        idle.wait_for_load(running=2)
        assert idle.http.post("/abort_request", json={"rid": "r1"}).is_success
        assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        assert len(other.result()["output_ids"]) == 200


def test_a_client_that_leaves_frees_the_engine(idle):
    idle.long_stream(prompt(8, "leaves"), max_tokens=4000).close()
    idle.wait_for_load(running=0)
    # SGLang and vLLM refuse to flush while any request runs, so the request is gone from them too.
    wait_until(lambda: idle.http.post("/flush_cache").is_success, timeout_s=5)


def test_load_and_cache_use_reach_the_metrics(idle):
    def metric(name):
        return idle.gateway.metric(f"forebay_scheduler_{name}")

    assert idle.http.post("/flush_cache").is_success
    wait_until(lambda: metric("cache_used_tokens") == 0)
    with idle.long_stream(prompt(1000, "load")):
        wait_until(lambda: metric("running_requests") == 1 and metric("cache_used_tokens") > 900)
        assert metric("cache_capacity_tokens") == pytest.approx(CACHE_TOKENS, rel=0.1)


def test_an_embedded_engines_own_metrics_are_on_the_gateways_page(idle):
    idle.only_embedded()

    def generated():
        return idle.gateway.metric(f"{idle.engine}:generation_tokens_total", scheduler=idle.scheduler.address)

    before = generated()
    idle.generate(prompt(8, "metrics"))
    wait_until(lambda: generated() >= before + 8)


def test_sglangs_prefill_steps_are_counted(idle):
    if idle.engine != "sglang":
        pytest.skip("vLLM reports them only with graphs")
    before = idle.gateway.metric("forebay_prefill_steps_total", mode="eager")
    idle.generate(prompt(3 * STEP_TOKENS, "steps"))
    wait_until(lambda: idle.gateway.metric("forebay_prefill_steps_total", mode="eager") >= before + 3)
    assert idle.gateway.metric("forebay_prefill_steps_total", mode="graph") == 0


def first_to_finish(deployment, prompt_length, blocker, *, running, queued):
    """Queue a low priority and then a high one behind `blocker`, and close it."""
    with ThreadPoolExecutor() as pool:
        waiting = {}
        for priority, load in zip((-3, 3), zip(running, queued, strict=True), strict=True):
            ids = prompt(prompt_length, f"priority {priority}")
            waiting[pool.submit(deployment.generate, ids, {"max_new_tokens": 20}, priority=priority)] = (
                priority
            )
            deployment.wait_for_load(*load)
        blocker.close()
        return waiting[next(as_completed(waiting))]


def test_a_higher_priority_leaves_the_schedulers_queue_first(idle):
    with ExitStack() as stack:
        streams = [stack.enter_context(idle.long_stream(prompt(8, n), 1000)) for n in range(MAX_RUNNING)]
        assert first_to_finish(idle, 8, streams[0], running=[MAX_RUNNING] * 2, queued=[1, 2]) == 3


def test_a_higher_priority_gets_the_engines_memory_first(idle):
    idle.only_sglang_or_vllm()
    with idle.long_stream(prompt(2500, "fills the cache"), max_tokens=1500) as blocker:
        assert first_to_finish(idle, 2500, blocker, running=[2, 3], queued=[0, 0]) == 3


def test_preempted_requests_finish_and_are_counted(idle):
    idle.only_sglang_or_vllm()
    before = idle.gateway.metric("forebay_scheduler_preemptions_total")
    prompts = [prompt(700, f"crowd {n}") for n in range(MAX_RUNNING)]
    replies = idle.generate(prompts, {"max_new_tokens": 520})
    assert [len(reply["output_ids"]) for reply in replies] == [520] * MAX_RUNNING
    wait_until(lambda: idle.gateway.metric("forebay_scheduler_preemptions_total") > before)


# Last, because it ends the deployment.
def test_sigterm_finishes_the_streams_and_leaves_no_process(idle):
    processes = idle.processes()
    with idle.long_stream(prompt(8, "drain"), max_tokens=300) as stream:
        idle.scheduler.process.terminate()
        wait_until(lambda: idle.report()["state"] == "draining")
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert idle.scheduler.process.wait(90) == 0
    assert "Traceback" not in idle.scheduler.log()
    assert "still alive" not in idle.scheduler.log()  # SGLang's ranks left when they were told to
    wait_until_gone(processes)
