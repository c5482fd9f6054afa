"""A gateway outlives the failure of its log, its descriptors, its disk and its temporary folder."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from loadtest import servers
from loadtest.faults import LogPipe, frozen, idle_connections, lowered_limit
from loadtest.servers import wait_until
from tests.operations.support import (
    alive,
    chat,
    connection,
    http,
    model,
    post,
    read_to_end,
    scheduler_of,
    serve,
    status,
    workers_of,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /dev/full")
BUFFERED = {"PYTHONUNBUFFERED": ""}  # as in production; without buffers, some failures of a log do not show
TLS_HELLO = bytes.fromhex("16030100a5010000a10303") + bytes(32)
PATIENCE_S = 120


def await_ready(server):
    wait_until(lambda: servers.answers(server.url) and status(server) == 200, PATIENCE_S)


def kill_scheduler(server):
    (victim := scheduler_of(server)).kill()
    wait_until(lambda: not alive([victim]))


def ask(server, request_id, text="Hello"):
    post(server, chat(text), headers={"x-request-id": request_id}).raise_for_status()


def completion_tokens_in_usage(server):
    return sum(map(int, re.findall(r'"completion_tokens":(\d+)', http.get(f"{server.url}/usage").text)))


def port_of(server):
    return urlsplit(server.url).port


class TestOneWorker:
    @pytest.fixture(scope="class")
    @staticmethod
    def log(tmp_path_factory):
        with closing(LogPipe(tmp_path_factory.mktemp("log") / "pipe")) as log:
            yield log

    @pytest.fixture(scope="class")
    @staticmethod
    def server(log, tmp_path_factory):
        python = tmp_path_factory.mktemp("bin") / "python"
        python.write_text(f'#!/bin/sh\nulimit -n 512\nexec "{sys.executable}" "$@"\n')
        python.chmod(0o700)
        options = {"wait": False, "output": log.writer, "env": BUFFERED, "python": python}
        with serve("--request-log", "prompts", **options) as server:
            await_ready(server)
            yield server

    def test_a_log_that_nobody_reads_stalls_nothing_and_loses_nothing(self, server, log):
        for number in range(100):  # several times what a pipe holds
            ask(server, f"stalled-{number}", " word" * 500)
        with connection(server, TLS_HELLO) as client:
            assert b" 400 " in read_to_end(client)
        ask(server, "stalled-100")
        wait_until(lambda: log.read().count(b'"request_id":"stalled-') == 101)
        assert b"Invalid HTTP request" in log.data

    def test_a_scheduler_is_restarted_while_the_log_is_closed_and_logging_resumes(self, server, log):
        with log.closed():
            ask(server, "closed")
            kill_scheduler(server)
            wait_until(lambda: status(server) == 503)
            await_ready(server)
        ask(server, "reopened")
        wait_until(lambda: b'"reopened"' in log.read())
        assert b'"closed"' in log.data and b"restarting it" in log.data

    def test_control_characters_in_a_logged_prompt_are_escaped(self, server, log):
        text = "é\u2028\u2029\x85\x9b\x1b\u202e好"
        ask(server, "controls", text)
        ask(server, "next")
        wait_until(lambda: b'"next"' in log.read())
        (line,) = (line for line in log.data.decode().splitlines() if '"controls"' in line)
        assert line.isprintable() and "好" in line and text in json.loads(line)["prompt"]

    def test_idle_connections_leave_the_descriptors_that_a_restart_needs(self, server):
        process, before = psutil.Process(server.process.pid), scheduler_of(server)
        with idle_connections(port_of(server), 600):
            kill_scheduler(server)
            wait_until(lambda: set(process.children()) - {before} and len(process.children()) == 2)
            assert process.num_fds() < 512
        await_ready(server)

    def test_a_restart_and_a_reconnection_wait_for_free_descriptors(self, server, log):
        with lowered_limit(server.process.pid, resource.RLIMIT_NOFILE, 3):
            kill_scheduler(server)
            wait_until(lambda: b"cannot start the scheduler (Too many open files)" in log.read(), PATIENCE_S)
            wait_until(lambda: b"cannot open a socket (Too many open files)" in log.read())
        await_ready(server)
        ask(server, "after")


def test_a_log_on_a_full_disk_stops_no_start_restart_or_exit():
    with (
        Path("/dev/full").open("wb") as full,
        serve(wait=False, output=full.fileno(), env=BUFFERED) as server,
    ):
        await_ready(server)
        ask(server, "lost")
        kill_scheduler(server)
        wait_until(lambda: status(server) == 503)
        await_ready(server)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_hung_engine_is_ended_though_its_stacks_cannot_be_logged(tmp_path):
    flags = ("--sim-token-ms", 600_000, "--stall-timeout-s", 1, "--request-log", "prompts")
    with closing(LogPipe(tmp_path / "pipe")) as log, serve(*flags, wait=False, output=log.writer) as server:
        await_ready(server)
        hung = scheduler_of(server)
        filler = os.open(tmp_path / "pipe", os.O_WRONLY | os.O_NONBLOCK)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(filler, b"\n")
        os.close(filler)
        assert "the engine hung" in post(server, chat()).text
        wait_until(lambda: not alive([hung]))


class TestAnOutsideScheduler:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        return tmp_path_factory.mktemp("run")

    @pytest.fixture(scope="class")
    @staticmethod
    def keys(tmp_path_factory):
        (path := tmp_path_factory.mktemp("keys") / "keys.toml").write_text('[keys.ann]\nkey = "ann"\n')
        return path

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder, keys):
        with servers.scheduler("--model", model(), "--engine", "sim", wait=False) as scheduler:
            flags = ("--model", model(), "--scheduler", scheduler.address, "--api-keys-file", keys)
            with servers.serve(*flags, env={"TMPDIR": str(folder), **BUFFERED}) as server:
                yield server

    @pytest.mark.parametrize("value", ["9" * 5000, "[" * 5000], ids=["digits", "nesting"])
    def test_a_key_file_that_breaks_its_parser_leaves_the_rest_working(self, server, keys, value):
        complaints = server.log().count("keeping the last good keys")
        keys.write_text(f'[keys.ann]\nkey = "ann"\npriority = {value}\n')
        wait_until(lambda: server.log().count("keeping the last good keys") > complaints)
        assert post(server, chat(), "ann").status_code == 200
        keys.write_text(f'[keys.ann]\nkey = "ann"\n[keys.new]\nkey = "new{value[0]}"\n')
        wait_until(lambda: post(server, chat(), f"new{value[0]}").status_code == 200)

    def test_a_line_cut_by_a_full_disk_is_finished_once_there_is_room(self, server):
        before = post(server, chat(), "ann").headers["x-request-id"]
        server.record(before)
        limit = server.log_path.stat().st_size + 20
        with lowered_limit(server.process.pid, resource.RLIMIT_FSIZE, limit):
            cut = post(server, chat(), "ann").headers["x-request-id"]
            wait_until(lambda: server.log_path.stat().st_size == limit)
        later = post(server, chat(), "ann").headers["x-request-id"]
        assert server.record(cut)["status"] == server.record(later)["status"] == 200

    def test_sighup_stops_it_and_leaves_no_folder(self, server, folder):
        assert list(folder.iterdir())
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 0
        assert not list(folder.iterdir())


class TestTwoWorkers:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        return tmp_path_factory.mktemp("run")

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder):
        with serve("--workers", 2, env={"TMPDIR": str(folder)}) as server:
            yield server

    @staticmethod
    def each_worker(server):
        """While the other is frozen, one worker takes every new connection."""
        for other in workers_of(server):
            with ExitStack() as stack:
                stack.enter_context(frozen(other.pid))
                await_ready(server)
                yield

    def test_a_warning_at_start_up_appears_once(self, server):
        for _ in self.each_worker(server):
            pass
        warnings = [line.split(" WARNING ")[1] for line in server.log().splitlines() if " WARNING " in line]
        assert sum("tool" in warning for warning in warnings) == 1, warnings

    def test_a_removed_temporary_folder_costs_no_count_and_no_restart(self, server, folder):
        def tokens():
            return server.metric("forebay_completion_tokens_total")

        for _ in self.each_worker(server):
            post(server, chat(max_tokens=3)).raise_for_status()
            wait_until(lambda: tokens() in (3, 6))
        wait_until(lambda: tokens() == 6)
        scheduler = scheduler_of(server)
        (launch,) = folder.iterdir()
        shutil.rmtree(launch.rename(folder / "removed"))
        wait_until(lambda: tokens() == 6)
        assert launch.stat().st_mode & 0o777 == 0o700

        old = workers_of(server)
        old[0].kill()
        server.wait_for_log("the gateway worker exited", PATIENCE_S)
        wait_until(lambda: len(set(workers_of(server)) - set(old)) == 1, PATIENCE_S)
        for _ in self.each_worker(server):
            post(server, chat(max_tokens=3)).raise_for_status()
        wait_until(lambda: tokens() == 12)
        wait_until(lambda: completion_tokens_in_usage(server) == 12)
        assert scheduler_of(server) == scheduler and "Traceback" not in server.log()

    def test_files_are_kept_too_young_for_a_cleaner(self, server, folder):
        (socket,) = folder.glob("*/scheduler")
        os.utime(socket, (0, 0))
        wait_until(lambda: socket.stat().st_mtime > 0)
