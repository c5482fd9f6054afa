"""`forebay check` against `sim`, through real sockets. tests/evals runs it on a real model."""

import json
import socket
import socketserver
import threading
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.commands.check import aborts, gsm8k, prefill
from gateway.commands.check.deployment import Deployment
from gateway.commands.check.results import Failed, Skipped
from loadtest.servers import ROOT, free_port, serve
from loadtest.v4_folder import v4_folder

KEY = "the-teams-key"
CAP = 4096
CALL = (
    'Ask.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">\n'
    '<｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
# A reply for each request of one run, in order. `sim` then starts again from the first.
FIT_REPLIES = [
    "Add them.</think>42",
    *[CALL, "Tell.</think>It is 17 degrees."] * 3,
    'Pick one.</think>{"city": "Oslo", "size": "size-1"}',
    *["OK"] * 4,  # the prefix cache and the aborts
    "7351",
    *["OK"] * 5,  # first tokens
]
TOOL_LOOPS = {"Tool loop, Chat Completions", "Tool loop, Responses", "Tool loop, Messages"}


@contextmanager
def scripted(folder, replies, *flags):
    script = folder / "replies.jsonl"
    script.write_text("\n".join(json.dumps({"text": text}) for text in replies))
    with serve("--model", v4_folder(), "--engine", "sim", "--sim-replies", script, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    flags = ["--api-key", KEY, "--served-model-name", "v4", "--sim-token-ms", 2]
    cap = ["--cuda-graph-prefill-max-context", CAP]
    with scripted(tmp_path_factory.mktemp("fit"), FIT_REPLIES, *flags, *cap) as server:
        yield server


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(aborts, "WAIT_S", 1)


@contextmanager
def proxy(url, *, buffers=False):
    """One that never tells the gateway that a client has left. It may also hold a stream back to its end."""
    upstreams = []

    def pass_answers(upstream, client):
        held = b""
        with suppress(OSError):
            while data := upstream.recv(65536):
                held += data
                if not (buffers and b"text/event-stream" in held) or b"[DONE]" in held:
                    with suppress(OSError):
                        client.sendall(held)
                    held = b""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            upstreams.append(upstream := socket.create_connection(("127.0.0.1", urlsplit(url).port)))
            threading.Thread(target=pass_answers, args=(upstream, self.request), daemon=True).start()
            with suppress(OSError):
                while data := self.request.recv(65536):
                    upstream.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            for upstream in upstreams:
                with upstream, suppress(OSError):
                    upstream.shutdown(socket.SHUT_RDWR)


def check(url, *flags, key=KEY):
    arguments = ["check", "--url", url, "--long-prompt-tokens", CAP, *flags]
    return CliRunner().invoke(main, list(map(str, arguments)), env={"FOREBAY_API_KEY": key})


def by_name(result):
    return {each["name"]: each for each in json.loads(result.stdout)["checks"]}


def failed(result):
    return {name for name, each in by_name(result).items() if each["status"] == "failed"}


def test_a_fit_deployment_passes_every_check(fit):
    result = check(fit.url, "--json", "--model", "V4")
    checks = by_name(result)
    assert {each["status"] for each in checks.values()} == {"passed"}, result.stdout
    assert (result.exit_code, len(checks)) == (0, 12)
    assert "[12/12] First token, past the cap" in result.stderr
    under, past = (checks[f"First token, {side} the cap"]["figures"] for side in ("under", "past"))
    assert 0 < under["cached_tokens"] < under["prompt_tokens"] < CAP < past["prompt_tokens"]
    assert checks["Recall"]["figures"]["prompt_tokens"] == pytest.approx(CAP, abs=100)
    assert KEY not in result.output


def test_a_proxy_that_hides_a_clients_leaving_fails_with_advice(fit):
    with proxy(fit.url) as url:
        result = check(url)
    table = " ".join(result.stdout.split())
    assert "Abort FAILED the request still held its slot" in table
    assert "To do: have the proxy in front of the gateway close its own connection" in table
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "11 passed, 1 failed, 0 skipped.")


def test_a_proxy_that_buffers_streams_fails(v4_gateway, monkeypatch):
    monkeypatch.setattr(aborts, "REPLY_TOKENS", 100)
    with (
        proxy(v4_gateway.url, buffers=True) as url,
        closing(Deployment(url, "", None)) as deployment,
        pytest.raises(Failed) as raised,
    ):
        aborts.abort(deployment)
    assert "buffering" in raised.value.advice


def test_wrong_replies_fail_their_checks_and_questions_are_scored(tmp_path):
    flags = ["--sim-token-ms", 2, "--cache-tokens", 64]
    with scripted(tmp_path, ["Hm.</think>Answer: 6"], *flags) as server:
        result = check(server.url, "--json", "--gsm8k", ROOT / "tests/evals/questions.jsonl")
    assert failed(result) == {"Reasoning", *TOOL_LOOPS, "Schema", "Prefix cache", "Recall"}
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (1, False)
    checks = by_name(result)
    assert all(checks[name]["advice"] for name in failed(result))
    assert checks["First token, past the cap"]["status"] == "skipped"
    scored = checks["GSM8K"]
    assert (scored["status"], scored["figures"]["right"], scored["figures"]["questions"]) == (
        "measured",
        2,
        6,
    )
    assert scored["found"].startswith("33.3% ± 36.7%")


def test_a_cap_that_would_take_minutes_to_reach_is_skipped(fit):
    with closing(Deployment(fit.url, KEY, None)) as deployment, pytest.raises(Skipped, match=str(CAP)):
        prefill.Prefill(deployment, None).under_the_cap()


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        ([], None, "needs a key"),
        ([], "another", "does not accept this key"),
        (["--model", "v5"], KEY, "--model: 'v5'"),
        (["--long-prompt-tokens", 10**9], KEY, "--long-prompt-tokens: at most"),
        (["--gsm8k", "absent.jsonl"], KEY, "--gsm8k: cannot read absent.jsonl"),
        (["--url", "no address"], KEY, "is not an address"),
    ],
)
def test_a_mistake_is_named_before_any_check_runs(fit, flags, key, message):
    result = check(fit.url, *flags, key=key)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, message in line) == (1, "", True), line


def test_a_gateway_that_is_not_there_is_named():
    result = check(f"127.0.0.1:{free_port()}")
    assert (result.exit_code, "cannot reach" in result.stderr) == (1, True)


def test_a_gateway_that_goes_away_fails_the_check_that_is_running(v4_gateway):
    with proxy(v4_gateway.url) as url:
        deployment = Deployment(url, "", None)
    with closing(deployment), pytest.raises(Failed, match="the connection failed"):
        gsm8k.accuracy([gsm8k.Problem("1 + 1?", 2)], deployment)
