"""Cache admission in real processes: what gateways, clients and operators see of it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from loadtest.servers import scheduler, serve, wait_until
from tests.bridge.rig import prompt, smol

AGENTS, TOKENS = 6, 4200
# It holds two of the agents, and takes 1.4 s to fill.
SMALL_CACHE = ("--engine", "sim", "--cache-tokens", 11_000, "--sim-prefill-tokens-per-s", 8000)


def ask(http, ids, **fields):
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 2}, **fields}
    return http.post("/generate", json=body).raise_for_status()


@contextmanager
def crowd(gateway):
    """Agents that ask again and again. Gives a client, and the cached tokens of each one's turns so far."""
    stop, cached = threading.Event(), [[] for _ in range(AGENTS)]

    def converse(seed):
        ids = prompt(seed, TOKENS).tolist()
        while not stop.wait(0.02):
            answer = ask(http, ids, stream=True)
            chunks = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
            cached[seed].append(chunks[-1]["meta_info"]["cached_tokens"])
            ids += chunks[-1]["output_ids"]

    with httpx.Client(base_url=gateway.url, timeout=120) as http, ThreadPoolExecutor(AGENTS) as pool:
        running = [pool.submit(converse, seed) for seed in range(AGENTS)]
        try:
            yield http, cached
        finally:
            stop.set()
        for each in running:
            each.result()


def turns(cached):
    return [each for agent in cached for each in agent]


def states(http):
    return [each["state"] for each in http.get("/requests").json()["requests"]]


def test_those_who_wait_are_shown_and_logged_and_all_are_served():
    with serve("--model", smol().folder, *SMALL_CACHE) as gateway:
        with crowd(gateway) as (http, cached):
            wait_until(lambda: "cache" in states(http), 60)
            wait_until(lambda: gateway.metric("forebay_scheduler_cache_waiting_requests") >= 3)
            assert http.get("/status").json()["models"][0]["schedulers"][0]["cache_waiting_requests"]
            short = ask(http, prompt(9, 500).tolist())
            wait_until(lambda: sum(map(bool, turns(cached))) > 0.8 * len(turns(cached)), 60)
        assert "cache_wait_ms" not in gateway.record(short.headers["x-request-id"])
        gateway.wait_for_log('"cache_wait_ms":', 30)
        wait_until(lambda: gateway.metric("forebay_cache_wait_seconds_count") >= 3)
        wait_until(lambda: gateway.metric("forebay_scheduler_cache_waiting_requests") == 0)


def test_a_waiting_turn_is_kept_alive_and_frees_its_spot_when_its_client_leaves():
    body = {"input_ids": prompt(9, TOKENS).tolist(), "stream": True, "priority": -1}
    with serve("--model", smol().folder, *SMALL_CACHE, "--stream-keep-alive-s", 0.2) as gateway:
        with crowd(gateway) as (http, _):
            wait_until(lambda: "cache" in states(http), 60)
            with http.stream("POST", "/generate", json=body) as waiting:
                assert next(waiting.iter_lines()) == ""  # this route's keep-alive
            assert gateway.record(waiting.headers["x-request-id"])["finish"] == "disconnect"
        wait_until(lambda: gateway.metric("forebay_scheduler_cache_waiting_requests") == 0)


@pytest.mark.parametrize("flag", ["--cache-admission=false", "--host-cache-ratio=4"])
def test_nobody_waits_when_it_is_off_or_a_host_tier_is_said_to_hold_them_all(flag):
    with serve("--model", smol().folder, *SMALL_CACHE, flag) as gateway:
        with crowd(gateway) as (_, cached):
            wait_until(lambda: len(turns(cached)) >= 4 * AGENTS, 60)
        assert "cache_wait_ms" not in gateway.log()
        assert max(turns(cached)[: 4 * AGENTS]) < TOKENS // 2


def test_a_released_gateway_gains_from_it_too(released_tree):
    model = ("--model", smol().folder)
    with (
        scheduler(*model, *SMALL_CACHE) as engine,
        serve(*model, "--scheduler", engine.address, root=released_tree) as gateway,
        crowd(gateway) as (_, cached),
    ):
        wait_until(lambda: sum(each > 4000 for each in turns(cached)) > 8 * AGENTS, 60)


def test_agents_without_a_place_go_to_a_scheduler_that_has_room(tmp_path_factory):
    model, late = ("--model", smol().folder), f"ipc://{tmp_path_factory.mktemp('c')}/late"
    with (
        scheduler(*model, *SMALL_CACHE) as first,
        serve(*model, "--scheduler", first.address, "--scheduler", late) as gateway,
        ExitStack() as stack,
        crowd(gateway) as (http, cached),
    ):
        wait_until(lambda: "cache" in states(http), 60)
        stack.enter_context(scheduler(*model, "--engine", "sim", address=late))
        before = [len(each) for each in cached]
        wait_until(lambda: all(len(now) > then + 20 for now, then in zip(cached, before, strict=True)), 90)
        wait_until(lambda: gateway.metric("forebay_scheduler_cache_waiting_requests") == 0, 60)
        wait_until(lambda: gateway.metric("forebay_scheduler_cache_used_tokens", scheduler=late) >= 4 * 4096)
