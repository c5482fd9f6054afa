"""Promises of the docs that were once broken."""

import http.server
import os
import subprocess
import sys
import threading
import time

import anthropic
import pytest

from gateway.observe.record import Record
from loadtest.servers import ROOT
from tests.operations.support import chat, post, serve


def test_a_messages_request_that_is_aborted_says_so():
    with (
        serve("--sim-token-ms", 20) as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client,
        client.messages.stream(**chat(max_tokens=8000), extra_body={"rid": "job"}) as stream,
    ):
        assert post(server, {"rid": "job"}, path="/abort_request").json() == {"aborted": 1}
        assert stream.get_final_message().stop_reason == "abort"


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_durations_ignore_a_step_of_the_wall_clock(step_s, monkeypatch):
    record, wall_clock = Record("id"), time.time
    time.sleep(0.01)
    monkeypatch.setattr(time, "time", lambda: wall_clock() + step_s)
    record.lap("read")
    assert 9 < record.stages_ms["read"] <= record.elapsed_ms() < 600_000


class _Portal(http.server.BaseHTTPRequestHandler):
    """Answers everything with a web page, as a captive portal does."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<html>Please log in</html>")

    do_HEAD = do_GET


class _HangsUp(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        pass

    do_HEAD = do_GET


@pytest.mark.parametrize("hub", [_Portal, _HangsUp])
def test_a_broken_hub_gives_one_line_at_start_up(hub, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        flags = ["--model", "some/model", "--engine", "sim", "--port", "0"]
        command = [sys.executable, "-m", "gateway", "serve", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT, env=env)
        server.shutdown()
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "the hub did not give it" in done.stderr.splitlines()[-1]
