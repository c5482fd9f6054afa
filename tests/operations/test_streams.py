"""Bodies and streams are the same under `forebay serve`, which takes shortcuts, and under plain ASGI."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path

import pytest

from loadtest import servers
from loadtest.servers import ROOT, Running, answers, free_port, wait_until
from tests.operations.support import (
    CHAT,
    ENDLESS,
    chat,
    connection,
    head,
    http,
    model,
    post,
    read_to_end,
    status,
)


@pytest.fixture(scope="module")
def scheduler():
    with servers.scheduler("--model", model(), "--engine", "sim", "--sim-token-ms", 0.3) as running:
        yield running


@pytest.fixture(scope="module", params=["forebay", "hypercorn"])
def server(request, scheduler):
    if request.param == "forebay":
        with servers.serve("--model", model(), "--scheduler", scheduler.address) as running:
            yield running
        return
    pytest.importorskip("hypercorn")
    bind = f"127.0.0.1:{free_port()}"
    env = os.environ | {"FOREBAY_MODEL": model(), "FOREBAY_SCHEDULER": scheduler.address}
    command = [sys.executable, "-m", "hypercorn", "gateway:create_app()", "--bind", bind]
    with subprocess.Popen(command, env=env, cwd=ROOT) as process:
        try:
            running = Running(process, Path(), f"http://{bind}")
            wait_until(lambda: answers(running.url) and status(running) == 200, 120)
            yield running
        finally:
            process.terminate()


def raw(body, more=""):
    data = json.dumps(body).encode()
    return head(len(data), more=more) + data


def wait_for_running(server, count):
    wait_until(
        lambda: http.get(f"{server.url}/server_info").json()["schedulers"][0]["running_requests"] == count
    )


def test_a_reader_that_lets_the_socket_fill_still_gets_every_token_in_order(server):
    body = chat(max_tokens=5000, ignore_eos=True, logprobs=True, top_logprobs=20)
    with connection(server, raw(body | {"stream": True}), receive_bytes=65_536) as client:
        response = HTTPResponse(client)
        response.begin()
        expected = post(server, body).json()["choices"][0]  # it ends after the stream, which is not read
        data = response.read()
    assert len(data) > 6 * 2**20  # more than the kernel holds
    *events, done = [line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data")]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert done == b"[DONE]" and choices[-1]["finish_reason"] == "length"
    assert "".join(each["delta"].get("content", "") for each in choices) == expected["message"]["content"]
    scores = [score for each in choices if "logprobs" in each for score in each["logprobs"]["content"]]
    assert scores == expected["logprobs"]["content"]


@pytest.mark.parametrize("padding", [0, 100_000, 3_000_000])
def test_a_client_that_leaves_before_any_reply_frees_its_slot(server, padding):
    """Nothing is written, so only reading can notice it, and a large body makes uvicorn pause that."""
    body = chat(max_tokens=ENDLESS, ignore_eos=True, padding="x" * padding)
    before = server.metric("forebay_requests_total", status="499")
    with connection(server, raw(body)):
        wait_until(lambda: server.metric("forebay_requests_in_flight") == 1)
    wait_until(lambda: server.metric("forebay_requests_total", status="499") == before + 1)
    wait_for_running(server, 0)


def test_pipelined_streams_come_whole_and_in_order(server):
    first, second = (chat(max_tokens=n, stream=True, ignore_eos=True, padding="x" * 40_000) for n in (40, 1))
    requests = raw(first, "X-Request-Id: one\r\n") + raw(second, "X-Request-Id: two\r\nConnection: close\r\n")
    with connection(server, requests) as client:
        _, one, two = read_to_end(client).split(b"HTTP/1.1 200")
    assert b"x-request-id: one" in one and b"x-request-id: two" in two
    assert all(each.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n") for each in (one, two))


def test_large_bodies_that_arrive_together_stay_whole_and_apart(server):
    texts = [f"{number} " * 150_000 for number in range(4)]

    def render(text):
        return post(server, chat(text), path=f"{CHAT}/render").json()["prompt"]

    with ThreadPoolExecutor(len(texts)) as pool:
        assert all(text in prompt for text, prompt in zip(texts, pool.map(render, texts), strict=True))
