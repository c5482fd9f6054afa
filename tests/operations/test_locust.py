"""Short runs of the locust scripts, in processes of their own: locust patches the standard library."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest

from loadtest import servers
from loadtest.servers import ROOT, wait_until
from loadtest.v4_folder import v4_folder
from tests.usage.browser import CHROMIUM, DRIVER, LAPTOP, chromium

APIS = ("chat/completions", "messages", "responses")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two slots. A reply of 100 tokens holds one for 5 s."""
    keys = tmp_path_factory.mktemp("locust") / "keys.toml"
    keys.write_text('[keys.ann]\nkey = "a"\n[keys.bob]\nkey = "b"\n')
    engine = ("--engine", "sim", "--sim-token-ms", 50, "--max-running-requests", 2)
    with servers.serve("--model", v4_folder(), *engine, "--api-keys-file", keys) as server:
        yield server


@pytest.fixture(autouse=True)
def two_keys(monkeypatch):
    monkeypatch.setenv("FOREBAY_API_KEY", "a, b")


@contextmanager
def locust(scripts, flags):
    files = ",".join(f"loadtest/locustfiles/{name}.py" for name in scripts.split())
    command = [sys.executable, "-m", "locust", "--only-summary", "-f", files, *flags.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.output = process.communicate()[0].decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_agents_resume_on_all_three_apis_with_several_keys_and_keep_within_their_context(server):
    def turns():
        return [json.loads(line) for line in server.log().splitlines() if '"request_id"' in line]

    def has_resumed(api):
        return any(turn["route"] == f"/v1/{api}" and turn.get("resumed") for turn in turns())

    flags = f"--headless -u 4 -r 4 --stop-timeout 20 -H {server.url} --context-tokens 24000 --reply-tokens 4"
    with locust("agents chats", flags) as run:
        wait_until(lambda: run.poll() is not None or (all(map(has_resumed, APIS)) and len(turns()) > 12), 180)
    assert run.returncode == 0, run.output
    assert all(f"{api}: first token" in run.output for api in APIS)
    assert re.search(r"Cache hits.*\n.* m?s +[1-9]\d+%", run.output)
    assert {turn["key"] for turn in turns()} == {"ann", "bob"}
    assert max(turn["prompt_tokens"] for turn in turns()) < 24_000


def test_a_ramp_finds_how_many_agents_keep_up_and_shows_it_on_the_page(server, tmp_path):
    port, chart = free_port(), tmp_path / "chart.svg"
    agents = "--context-tokens 24000 --reply-tokens 100 --tool-pause-s 0"
    ramp = f"--first-agents 2 --max-agents 3 --step-s 8 --first-token-s 1.5 --percentile 100 --chart {chart}"
    page = f"--autostart --web-host 127.0.0.1 --web-port {port}"

    def tab():
        try:
            (report,) = httpx.get(f"http://127.0.0.1:{port}/stats/requests").json()["extended_stats"]
        except httpx.TransportError:
            return []
        return [row["column0"] for row in report["data"]]

    with locust("ramp", f"-H {server.url} {agents} {ramp} {page}") as run:
        wait_until(lambda: run.poll() is not None or tab() == ["2", "3"], 240)
        picture = httpx.get(f"http://127.0.0.1:{port}/forebay.svg", timeout=60)
    verdict = "At most 2 agents have 100% of first tokens within 1.5 s."
    assert run.returncode == 0, run.output
    assert all(verdict in shown for shown in (run.output, picture.text, chart.read_text()))


@pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")
def test_the_page_starts_ramps_with_fractions_and_shows_each_ones_chart_above_its_table(server):
    page = f"http://127.0.0.1:{(port := free_port())}"
    flags = f"-H {server.url} --context-tokens 24000 --reply-tokens 4 --first-agents 1 --max-agents 1"
    chart_above_table = """
        const chart = document.querySelector("img + table")?.previousSibling;
        return chart?.complete && chart.naturalWidth && chart.src;"""

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(page).is_success

    def chart():
        return browser.execute_script(chart_above_table)

    with locust("ramp", f"{flags} --web-host 127.0.0.1 --web-port {port} --step-s 3"), chromium() as browser:
        wait_until(is_up, 120)
        form = {"step_s": 2.5, "first_token_s": 9.5, "tool_pause_s": 0.1, "person_pause_s": 0.1}
        httpx.post(f"{page}/swarm", data={"host": server.url, **form}).raise_for_status()
        browser.look_as(LAPTOP)
        browser.get(f"{page}/?tab=forebay")
        first = wait_until(chart, 60)
        wait_until(lambda: browser.find_elements("xpath", "//button[text()='New']"))[0].click()
        browser.execute_script("arguments[0].click()", browser.one("button[type=submit]"))
        wait_until(lambda: chart() and chart() != first, 60)  # a browser keeps an image by its address
        assert not [each for each in browser.get_log("browser") if "forebay.svg" in each["message"]]
        rows = httpx.get(f"{page}/stats/requests").json()["stats"]
    assert all(len(str(row["response_time_percentile_0.95"])) < 9 for row in rows)


def test_a_run_in_which_nothing_is_answered_fails():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with locust("agents", f"--headless -u 1 --run-time 1s -H {url}") as run:
            assert run.wait(120) == 1
    assert "No request was answered" in run.output
