"""Changing the schedulers, or the gateway itself, while clients keep it busy."""

import codecs
import re
import socket
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import date

import httpx
import pytest

from gateway.commands.usage import from_folder
from gateway.settings.fields import GatewaySettings
from gateway.settings.loading import load_settings
from gateway.settings.scheduler_lists import SchedulerLists
from loadtest import servers
from loadtest.servers import free_port, wait_until
from tests.operations.support import CHAT, chat, http, last_event, model, post, stream

SIM = ("--engine", "sim", "--sim-token-ms", 5)
PATIENCE_S = 120


@pytest.fixture(scope="module")
def schedulers():
    with ExitStack() as stack:
        both = [
            stack.enter_context(servers.scheduler("--model", model(), *SIM, wait=False)) for _ in range(2)
        ]
        for each in both:
            each.wait_for_log("The scheduler is ready")
        yield [each.address for each in both]


@contextmanager
def load(url):
    """Clients that never retry: half keep their connection, and half open one for each request."""
    outcomes, stop = [], threading.Event()

    def run(keeps_alive, tokens):
        body = chat(max_tokens=tokens, stream=True, ignore_eos=True, stream_options={"include_usage": True})
        limits = httpx.Limits(max_keepalive_connections=int(keeps_alive))
        with httpx.Client(limits=limits, timeout=PATIENCE_S, verify=False) as client:
            while not stop.is_set():
                try:
                    answer = client.post(url + CHAT, json=body)
                except httpx.HTTPError as error:
                    outcomes.append(repr(error))
                    stop.wait(0.1)
                else:
                    is_whole = f'"completion_tokens":{tokens},' in answer.text and "[DONE]" in answer.text
                    outcomes.append("whole" if is_whole else f"{answer.status_code} {answer.text[-200:]}")

    def await_more(count=50):
        wanted = len(outcomes) + count
        wait_until(lambda: len(outcomes) >= wanted, PATIENCE_S)

    clients = [
        threading.Thread(target=run, args=(keeps, tokens)) for keeps in (0, 1) for tokens in (1, 1, 20, 200)
    ]
    for client in clients:
        client.start()
    try:
        await_more()
        yield await_more
        await_more()
    finally:
        stop.set()
        for client in clients:
            client.join()
    assert Counter(outcomes) == {"whole": len(outcomes)}


def states(server):
    return {
        each["address"]: each["state"] for each in http.get(f"{server.url}/server_info").json()["schedulers"]
    }


def test_a_saved_list_takes_effect_and_a_removed_scheduler_finishes_its_streams(schedulers, tmp_path):
    first, second = schedulers
    config, absent = tmp_path / "forebay.toml", f"ipc://{tmp_path}/absent"

    def save(*addresses):
        config.write_text(f"model = {model()!r}\nscheduler = {list(addresses)}")

    def answered_by():
        return server.record(post(server, chat()).headers["x-request-id"])["scheduler"]

    save(first)
    with servers.serve("--config", config) as server, load(server.url):
        with stream(server, ignore_eos=True, rid="long") as long:
            save(absent)
            wait_until(lambda: states(server) == {absent: "down", first: "ready"})
            assert answered_by() == first  # it stands in until one on the list is ready
            save(second)
            wait_until(lambda: states(server) == {second: "ready", first: "draining"})
            assert answered_by() == second
            assert post(server, {"rid": "long"}, path="/abort_request").json() == {"aborted": 1}
            assert "error" not in last_event(long)
        record = server.record(long.headers["x-request-id"])
        assert (record["scheduler"], record["finish"], record.get("moves")) == (first, "abort", None)
        wait_until(lambda: states(server) == {second: "ready"})
        save(second, first)
        wait_until(lambda: states(server) == {second: "ready", first: "ready"})


GOOD = "model = 'm'\nscheduler = ['ipc:///a']\n[models.small]\nmodel = 's'\nscheduler = ['ipc:///b']\n"


def lists_of(config, **flags):
    config.write_text(GOOD)
    settings = load_settings(GatewaySettings, {"config": config, **flags})
    return SchedulerLists(settings, settings.config_file)


@pytest.mark.parametrize(
    ("saved", "usable", "problem"),
    [
        ("", [], "lists no scheduler for"),
        (GOOD[:-4], [], "is not valid TOML"),
        (GOOD.replace("['ipc:///a']", "[]"), ["small"], "lists no scheduler for m"),
        (GOOD.replace("ipc:///b", "127.0.0.1:1"), ["m"], "write ipc:///path/to/socket"),
        (GOOD.replace("'s'", "'t'"), ["m"], "gives small another `model`"),
    ],
)
def test_a_list_that_cannot_be_used_changes_nothing_and_is_logged_once(
    tmp_path, caplog, saved, usable, problem
):
    lists = lists_of(config := tmp_path / "forebay.toml")
    config.write_text(saved)
    assert list(lists.read()) == usable and problem in caplog.text
    caplog.clear()
    assert list(lists.read()) == usable and not caplog.text


def test_a_flag_still_wins_over_the_saved_file(tmp_path):
    lists = lists_of(config := tmp_path / "forebay.toml", scheduler=("ipc:///flag",))
    config.write_bytes(codecs.BOM_UTF8 + GOOD.replace("///b", "///c").replace("\n", "\r\n").encode())
    assert lists.read() == {"small": ("ipc:///c",)}


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares a port's connections out")


@linux_only
def test_successors_take_the_port_over_under_load(schedulers, tmp_path):
    """From one worker to two and back, since a parent of workers holds the port too. No usage is lost."""
    flags = ("--model", model(), "--scheduler", schedulers[0], "--reuse-port", "--port", free_port())
    flags += ("--state-dir", tmp_path, "--drain-timeout-s", PATIENCE_S)
    log = ""
    with ExitStack() as stack:
        old = stack.enter_context(servers.serve(*flags))
        with load(old.url) as await_more:
            for workers in (2, 1):
                with stream(old, ignore_eos=True, rid="long") as long:
                    new = stack.enter_context(servers.serve(*flags, "--workers", workers))
                    await_more()
                    old.process.terminate()
                    old.wait_for_log("has left its port")
                    await_more()
                    assert old.process.poll() is None
                    post(new, {"rid": "long"}, path="/abort_request")
                    assert "error" not in last_event(long)
                assert old.process.wait(PATIENCE_S) == 0
                old.record(long.headers["x-request-id"])
                log += old.log()
                old = new
        old.process.terminate()
        assert old.process.wait(PATIENCE_S) == 0
        logged = [int(tokens) for tokens in re.findall(r'"completion_tokens":(\d+)', log + old.log())]
    days = from_folder(tmp_path, date.min, date.max)
    assert sum(day.requests for day in days) == len(logged)
    assert sum(day.completion_tokens for day in days) == sum(logged)


@linux_only
def test_a_successor_listens_and_tells_systemd_only_once_it_is_ready(tmp_path):
    port, address = free_port(), f"ipc://{tmp_path}/late"
    flags = (
        "--model",
        model(),
        "--scheduler",
        address,
        "--reuse-port",
        "--port",
        port,
        "--drain-timeout-s",
        1,
    )
    with ExitStack() as stack:
        manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind(str(tmp_path / "notify"))
        manager.setblocking(False)
        env = {"NOTIFY_SOCKET": manager.getsockname()}
        server = stack.enter_context(
            servers._forebay(["serve", *flags], f"http://127.0.0.1:{port}", env, sys.executable, servers.ROOT)
        )
        server.wait_for_log("listens once a scheduler is ready")
        assert not servers.answers(server.url)
        with pytest.raises(BlockingIOError):
            manager.recv(64)

        stack.enter_context(servers.scheduler("--model", model(), *SIM, address=address))
        manager.settimeout(PATIENCE_S)
        assert manager.recv(64) == b"READY=1"
        with stream(server, ignore_eos=True) as endless:
            server.process.terminate()
            assert "shutting down" in last_event(endless)["error"]["message"]  # the drain still has its limit
        assert server.process.wait(PATIENCE_S) == 0
