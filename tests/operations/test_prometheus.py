"""The shipped queries under a real Prometheus. `scripts/test-monitoring` runs these."""

import json
import math
import os
import re
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

from loadtest import servers
from loadtest.servers import ROOT, free_port, wait_until
from loadtest.v4_folder import v4_folder
from tests.operations.support import chat, converse, http, post, stream

pytestmark = pytest.mark.skipif("PROMETHEUS" not in os.environ, reason="run scripts/test-monitoring")
KEY = "sk-test"
SHIPPED = ROOT / "config" / "prometheus"


class Prometheus:
    def __init__(self, url):
        self._api = f"{url}/api/v1"

    def values(self, query):
        answer = http.get(f"{self._api}/query", params={"query": query}).raise_for_status().json()
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    def rules(self):
        try:
            answer = http.get(f"{self._api}/rules").raise_for_status().json()
        except httpx.HTTPError:  # it is starting
            return []
        return [rule for group in answer["data"]["groups"] for rule in group["rules"]]

    def firing(self):
        return {rule["name"] for rule in self.rules() if rule["state"] == "firing"}


@pytest.fixture(scope="module")
def engine():
    flags = ("--engine", "sim", "--sim-token-ms", 2, "--max-running-requests", 1, "--max-queued-requests", 0)
    with servers.scheduler("--model", v4_folder(), *flags) as scheduler:
        yield scheduler


@pytest.fixture(scope="module")
def server(engine):
    with servers.serve("--model", v4_folder(), "--scheduler", engine.address, "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """The shipped files, with this gateway's port and shorter waits."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = (SHIPPED / "prometheus.yml").read_text().replace("15s", "500ms")
    (folder / "prometheus.yml").write_text(
        config.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    )
    (folder / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 1s", (SHIPPED / "alerts.yml").read_text()))
    (folder / "forebay.key").write_text(KEY + "\n")
    command = [
        os.environ["PROMETHEUS"],
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        prometheus = Prometheus(f"http://{address}")
        wait_until(prometheus.rules)
        wait_until(lambda: prometheus.values("up") == [1])
        yield prometheus


def scraped(prometheus):
    now = time.time()
    wait_until(lambda: prometheus.values("timestamp(up)")[0] > now)


def test_the_graph_cap_is_the_smallest_power_of_two_that_covers_99_percent(server, prometheus):
    for length in [100] * 180 + [5000] * 19 + [100_000]:
        post(server, {"input_ids": [7] * length, "sampling_params": {"max_new_tokens": 1}}, KEY, "/generate")
    scraped(prometheus)
    (query,) = re.findall(r"```promql\n(.*)\n```", (ROOT / "docs" / "monitoring.md").read_text())
    assert prometheus.values(query) == [8192]


def test_every_panel_has_data_and_no_alert_fires_on_a_healthy_gateway(server, prometheus):
    for _ in range(2):
        converse(server, KEY)
        post(server, {}, KEY)
        scraped(prometheus)
    for panel in json.loads((ROOT / "config" / "grafana" / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            values = prometheus.values(target["expr"].replace("$__rate_interval", "5m"))
            assert values and all(map(math.isfinite, values)), panel["title"]
    assert not prometheus.firing()


def test_alerts_fire_for_overload_a_dead_scheduler_and_a_dead_gateway(engine, server, prometheus):
    with stream(server, 100_000, KEY) as response:
        wait_until(lambda: post(server, chat(), KEY) and "ForebayOverloaded" in prometheus.firing())
        engine.process.kill()
        response.read()
    wait_until(lambda: {"ForebayNoScheduler", "ForebaySchedulerDown"} <= prometheus.firing())

    for rule in prometheus.rules():
        assert rule["health"] == "ok"
        # What it compares with its threshold must exist, or it could never fire.
        measured = re.split(" > | == ", rule["query"])[0].replace("server_error", "overloaded")
        assert prometheus.values(measured), rule["name"]

    server.process.terminate()
    wait_until(lambda: "ForebayGatewayDown" in prometheus.firing())
