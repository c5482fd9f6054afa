"""Overload, aborts and clients that leave, against a scheduler with one slot and a queue of one."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from loadtest.servers import serve, wait_until
from loadtest.v4_folder import v4_folder
from tests.api.sse import data_events

ENDLESS = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1_000_000}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server():
    limits = ["--max-running-requests", 1, "--max-queued-requests", 1, "--max-queued-tokens", 1000]
    pace = ["--sim-token-ms", 2, "--sim-prefill-tokens-per-s", 20_000, "--stream-keep-alive-s", 0.2]
    with serve(
        "--model", v4_folder(), "--engine", "sim", *limits, *pace, "--chunked-prefill-size", 500
    ) as running:
        yield running


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client
        wait_for_load(client, 0, 0)
        wait_until(lambda: server.metric("forebay_requests_in_flight") == 0)


def wait_for_load(http, running, queued):
    def load():
        (scheduler,) = http.get("/server_info").json()["schedulers"]
        return scheduler["running_requests"], scheduler["queued_requests"]

    wait_until(lambda: load() == (running, queued))


@contextmanager
def raw_post(server, body, declared_bytes=None):
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30) as connection:
        length = declared_bytes or len(data)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_is_dropped_running_or_queued(server, http, stream):
    with raw_post(server, ENDLESS | {"stream": stream}):
        wait_for_load(http, 1, 0)
        with raw_post(server, ENDLESS | {"stream": stream}):
            wait_for_load(http, 1, 1)
        wait_for_load(http, 1, 0)
    wait_for_load(http, 0, 0)


def test_client_that_leaves_during_prefill_frees_its_slot(server, http):
    with raw_post(server, {"messages": [{"role": "user", "content": "8 " * 500_000}]}):
        wait_for_load(http, 1, 0)
    wait_for_load(http, 0, 0)  # its prefill would outlast this wait


def test_client_that_leaves_in_the_middle_of_its_body_is_logged_as_gone(server, http):
    before = server.metric("forebay_requests_total", status="499")
    with raw_post(server, ENDLESS, declared_bytes=10**6):
        wait_until(lambda: server.metric("forebay_requests_in_flight") == 1)
    wait_until(lambda: server.metric("forebay_requests_total", status="499") == before + 1)


def test_stop_string_frees_the_slot_though_the_engine_would_go_on(http):
    body = ENDLESS | {"stop": " ", "thinking": False}  # a stop string does not match in reasoning
    assert http.post(CHAT, json=body).json()["choices"][0]["finish_reason"] == "stop"
    wait_for_load(http, 0, 0)


def test_full_queue_is_a_503_before_headers_and_before_parsing(server, http):
    with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}), raw_post(server, ENDLESS):
        wait_for_load(http, 1, 1)
        for body in (json.dumps(ENDLESS | {"stream": True}), "not JSON at all" * 200_000):
            response = http.post(CHAT, content=body)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert "--max-queued-requests is 1" in response.json()["error"]["message"]
        assert http.post(f"{CHAT}/render", json=ENDLESS).status_code == 200
        assert http.get("/ready").status_code == 200
    assert server.metric("forebay_refusals_total", cause="overloaded") >= 2


def test_capacity_counts_tokens_but_an_idle_server_takes_any_prompt(http):
    long = {"messages": [{"role": "user", "content": "9 " * 1000}], "max_tokens": 1}
    assert http.post(CHAT, json=long).status_code == 200
    with http.stream("POST", CHAT, json=ENDLESS | {"stream": True}):
        response = http.post(CHAT, json=long)
    assert response.status_code == 503 and "--max-queued-tokens is 1000" in response.text


def test_choices_that_do_not_all_fit_leave_nothing_behind(http):
    assert http.post(CHAT, json=ENDLESS | {"n": 3}).status_code == 503
    wait_for_load(http, 0, 0)


def test_queued_stream_is_kept_alive_with_comments(http):
    with (
        http.stream("POST", CHAT, json=ENDLESS | {"stream": True}),
        http.stream("POST", CHAT, json=ENDLESS | {"stream": True}) as queued,
    ):
        lines = (line for line in queued.iter_lines() if line)
        assert [next(lines), next(lines)] == [": keep-alive"] * 2


def test_abort_matches_a_rid_exactly_and_ends_that_request_once(http):
    body = {"text": "Hi", "sampling_params": {"max_new_tokens": 10**6}}
    with (
        ThreadPoolExecutor() as pool,
        http.stream("POST", "/generate", json=body | {"rid": "r10", "stream": True}) as r10,
    ):
        r1 = pool.submit(http.post, "/generate", json=body | {"rid": "r1"})
        wait_for_load(http, 1, 1)
        assert http.post("/abort_request", json={"rid": "r"}).status_code == 404
        assert http.post("/abort_request", json={"rid": "r1"}).json() == {"aborted": 1}
        assert r1.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
        wait_for_load(http, 1, 0)

        twin = http.post("/generate", json=body | {"rid": "r10"})
        assert twin.status_code == 400 and "rid" in twin.text
        assert http.post("/abort_request", json={"abort_all": True}).json() == {"aborted": 1}
        finishes = [chunk["meta_info"]["finish_reason"] for chunk in data_events(r10.iter_lines())]
    assert [finish["type"] for finish in finishes if finish] == ["abort"]


def test_generate_stream_can_be_aborted_by_the_id_that_it_shows(http):
    with http.stream(
        "POST", "/generate", json={"text": "Hi", "sampling_params": {"max_new_tokens": None}, "stream": True}
    ) as response:
        chunks = data_events(response.iter_lines())
        assert http.post("/abort_request", json={"rid": next(chunks)["meta_info"]["id"]}).status_code == 200
        assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_oversized_content_length_gets_413_without_its_body(server):
    with raw_post(server, {}, declared_bytes=10**10) as connection:
        assert connection.recv(1024).startswith(b"HTTP/1.1 413")
