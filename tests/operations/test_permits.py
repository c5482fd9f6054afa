"""`max_concurrent_requests` counts replies at the schedulers, in all workers together."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gateway.admission.keys import Key
from gateway.admission.permits import FILE_NAME, Permits
from loadtest.servers import wait_until
from tests.operations.support import ENDLESS, bearer, chat, http, post, serve, stream

KEYS = """
[keys.ann]
key = "sk-ann"

[keys.pair]
key = "sk-pair"
max_concurrent_requests = 2
"""
HOLDER = """
import pathlib, sys
from gateway.admission.keys import Key
from gateway.admission.permits import Permits
print(len(Permits(pathlib.Path(sys.argv[1])).take(Key("a", max_concurrent_requests=3), 2)), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    keys.write_text(KEYS)
    limits = ("--max-running-requests", 4, "--max-queued-requests", 4, "--sim-token-ms", 5)
    with serve("--api-keys-file", keys, "--workers", 2, *limits) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def server(running):
    wait_until(lambda: running.metric("forebay_requests_in_flight", "sk-ann") == 0)
    wait_until(lambda: at_scheduler(running) == 0)
    return running


def at_scheduler(server):
    return sum(
        server.metric(f"forebay_scheduler_{each}_requests", "sk-ann") for each in ("running", "queued")
    )


def batch(server, tokens, **fields):
    """A stream with one reply for each of these lengths."""
    params = [{"max_new_tokens": each, "ignore_eos": True} for each in tokens]
    body = {"input_ids": [[5]] * len(tokens), "sampling_params": params, "stream": True, **fields}
    return http.stream("POST", server.url + "/generate", json=body, headers=bearer("sk-pair"))


def events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def test_the_limit_holds_whichever_worker_is_asked(server):
    with stream(server, key="sk-pair"), stream(server, key="sk-pair"):
        assert {post(server, chat(), "sk-pair").status_code for _ in range(30)} == {429}
    wait_until(lambda: post(server, chat(), "sk-pair").status_code == 200)


def test_a_permit_is_free_before_its_response_ends(server):
    with stream(server, key="sk-pair"):
        assert {post(server, chat(), "sk-pair").status_code for _ in range(30)} == {200}


def test_a_batch_of_300_is_served_two_at_a_time(server):
    running, most, ended = set(), 0, 0
    with batch(server, [3] * 300) as response:
        assert post(server, chat(), "sk-ann").status_code == 200
        for event in events(response):
            running.add(event["index"])
            most = max(most, len(running))
            if event["meta_info"]["finish_reason"]:
                running.remove(event["index"])
                ended += len(event["output_ids"]) == 3
    assert (most, ended) == (2, 300)


def test_a_paced_response_equals_an_unpaced_one(server):
    body = {"prompt": ["a", "b", "c"], "max_tokens": 3, "logprobs": 2}
    paced, plain = (post(server, body, key, "/v1/completions").json() for key in ("sk-pair", "sk-ann"))
    assert (paced["choices"], paced["usage"]["total_tokens"]) == (
        plain["choices"],
        plain["usage"]["total_tokens"],
    )


def test_samples_take_permits_and_give_them_back_as_they_end(server):
    with stream(server, key="sk-pair", n=5):
        assert post(server, chat(), "sk-pair").status_code == 429
    wait_until(lambda: at_scheduler(server) == 0)
    wait_until(lambda: post(server, chat(n=2), "sk-pair").status_code == 200)
    with batch(server, [ENDLESS, 2, 2]):
        wait_until(lambda: post(server, chat(), "sk-pair").status_code == 200)


def test_an_abort_ends_the_replies_that_have_not_started(server):
    with batch(server, [ENDLESS] * 6) as response:
        post(server, {"abort_all": True}, "sk-pair", "/abort_request").raise_for_status()
        reasons = [event["meta_info"]["finish_reason"] for event in events(response)]
    assert [reason["type"] for reason in reasons if reason] == ["abort"] * 6
    assert server.record(response.headers["x-request-id"])["prompt_tokens"] == 2


def test_a_batch_that_its_client_leaves_is_charged_only_for_the_prompts_that_started(server):
    with batch(server, [ENDLESS] * 6) as response:
        pass
    assert server.record(response.headers["x-request-id"])["prompt_tokens"] == 2


def test_a_dead_workers_permits_come_free_and_a_removed_file_forgets_nothing(tmp_path):
    permits, key = Permits(tmp_path), Key("a", max_concurrent_requests=3)

    def start_holder():
        command = [sys.executable, "-c", HOLDER, tmp_path]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return holder, int(holder.stdout.readline())

    with ExitStack() as stack:
        holder, held = start_holder()
        assert (held, len(permits.take(key, 9))) == (2, 1)
        assert len(permits.take(Key("b", max_concurrent_requests=3), 9)) == 3
        holder.kill()
        holder.wait()
        (tmp_path / FILE_NAME).unlink()
        assert len(permits.take(key, 1)) == 1
        assert start_holder()[1] == 1
