"""Stopping, being killed, and outliving a scheduler or a worker."""

import signal
from contextlib import ExitStack

import pytest

from loadtest.servers import wait_until
from tests.operations.support import (
    alive,
    chat,
    connection,
    descendants,
    head,
    last_event,
    post,
    read_to_end,
    scheduler_of,
    serve,
    status,
    stream,
    workers_of,
)

SLOW = ("--sim-token-ms", 20)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_fails_readiness_finishes_streams_in_time_and_leaves_nothing(workers, tmp_path):
    flags = ("--workers", workers, "--drain-timeout-s", 3, *SLOW)
    with serve(*flags, env={"TMPDIR": str(tmp_path)}) as server:
        family = descendants(server)
        with (
            stream(server, 50) as short,
            stream(server) as endless,
            connection(server, head(100) + b"{") as sender,
        ):
            server.process.terminate()
            wait_until(lambda: status(server) == 503 == post(server, chat()).status_code)
            server.process.terminate()
            assert status(server, "/health") == 200
            assert last_event(short)["choices"][0]["finish_reason"] == "length"
            assert last_event(endless)["error"]["message"].endswith("try again")
            assert b" 500 " not in read_to_end(sender)
        assert server.process.wait(30) == 0
        wait_until(lambda: not alive(family))
        assert not list(tmp_path.iterdir())
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_second_ctrl_c_ends_the_wait(workers):
    with serve("--workers", workers, "--drain-timeout-s", 600, *SLOW) as server, stream(server):
        family = descendants(server)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: status(server) == 503)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        wait_until(lambda: not alive(family))
        assert "Traceback" not in server.log()


def test_a_dead_scheduler_fails_its_streams_and_is_restarted_with_back_off():
    with serve(*SLOW) as server:
        for backoff_s in (0.5, 1):
            with stream(server) as response:
                scheduler_of(server).kill()
                assert last_event(response)["error"]["message"].endswith("try again")
            assert (status(server), status(server, "/health")) == (503, 200)
            server.wait_for_log(f"the scheduler exited with status -9; restarting it in {backoff_s} s", 30)
            wait_until(lambda: status(server) == 200)
        assert post(server, chat()).status_code == 200

        family = descendants(server)
        server.process.kill()
        wait_until(lambda: not alive(family))


def test_an_engine_that_hangs_behind_a_live_heartbeat_is_replaced():
    with serve("--sim-token-ms", 600_000, "--stall-timeout-s", 1) as server:
        hung = scheduler_of(server)
        answer = post(server, chat())
        assert answer.status_code == 503 and "the engine hung" in answer.text
        wait_until(lambda: not alive([hung]) and status(server) == 200)


def test_a_prefill_longer_than_the_stall_timeout_is_no_hang():
    flags = ("--sim-prefill-tokens-per-s", 1000, "--chunked-prefill-size", 100, "--stall-timeout-s", 1.5)
    with serve(*flags) as server:
        assert post(server, chat(" word" * 3000)).json()["usage"]["prompt_tokens"] > 3000


class TestWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        return tmp_path_factory.mktemp("run")

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder):
        with serve("--workers", 2, *SLOW, env={"TMPDIR": str(folder)}) as server:
            yield server

    @staticmethod
    def alone(server, worker):
        """While the other worker is paused, this one takes every new connection."""
        stack = ExitStack()
        (other,) = (each for each in workers_of(server) if each != worker)
        other.suspend()
        stack.callback(other.resume)
        wait_until(lambda: status(server) == 200)
        return stack

    def test_metrics_sum_all_workers(self, server):
        for worker, total in zip(workers_of(server), (3, 6), strict=True):
            with self.alone(server, worker):
                post(server, chat(max_tokens=3))
                # A worker counts in batches, so it must not be paused before it has counted.
                wait_until(lambda total=total: server.metric("forebay_completion_tokens_total") == total)
        for worker in workers_of(server):
            with self.alone(server, worker):
                wait_until(lambda: server.metric("forebay_completion_tokens_total") == 6)
                assert server.metric("forebay_scheduler_up") == 1
        assert server.log().count("Forebay is ready") == 1

    def test_an_abort_finds_a_request_of_another_worker(self, server):
        first, second = workers_of(server)
        with ExitStack() as stack:
            with self.alone(server, first):
                response = stack.enter_context(stream(server, rid="job"))
            with self.alone(server, second):
                assert post(server, chat(rid="job")).status_code == 400
                assert post(server, {"rid": "job"}, path="/abort_request").json() == {"aborted": 1}
            assert last_event(response)["choices"][0]["finish_reason"]

    def test_a_dead_worker_is_replaced_and_its_requests_are_forgotten(self, server):
        victim, _ = workers_of(server)
        with ExitStack() as stack:
            with self.alone(server, victim):
                stack.enter_context(stream(server))
            wait_until(lambda: server.metric("forebay_requests_in_flight") == 1)
            wait_until(lambda: server.metric("forebay_scheduler_running_requests") == 1)
            tokens = server.metric("forebay_completion_tokens_total")
            victim.kill()
            server.wait_for_log("the gateway worker exited with status -9", 30)
            assert server.metric("forebay_requests_in_flight") == 0
            assert server.metric("forebay_completion_tokens_total") == tokens
            wait_until(lambda: server.metric("forebay_scheduler_running_requests") == 0)
        wait_until(lambda: len(workers_of(server)) == 2)

    def test_sigkill_leaves_no_process_and_no_file(self, server, folder):
        family = descendants(server)
        server.process.kill()
        wait_until(lambda: not alive(family))
        assert not list(folder.iterdir())
