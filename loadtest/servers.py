"""Real `forebay` processes on loopback, for tests and benchmarks. `root` is the source tree to run."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")
ROOT = Path(__file__).parent.parent
START_TIMEOUT_S = 900


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def wait_until(condition: Callable[[], T], timeout_s: float = 30) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {timeout_s} s")
        time.sleep(0.03)
    return value


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    log_path: Path
    address: str  # a gateway's URL, or a scheduler's bridge address

    @property
    def url(self) -> str:
        return self.address

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, timeout_s: float = START_TIMEOUT_S) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.log())
            if has_exited and not match:
                raise RuntimeError(f"it exited with status {self.process.returncode}:\n{self.log()}")
            return match

        match = wait_until(found, timeout_s)
        assert match
        return match

    def record(self, request_id: str) -> dict[str, Any]:
        """A request's log line, once it is written."""
        line = self.wait_for_log(rf'\{{"request_id":"{re.escape(request_id)}".*\n', timeout_s=30)[0]
        record: dict[str, Any] = json.loads(line)
        return record

    def metric(self, name: str, api_key: str = "none", **labels: str) -> float:
        """The sum of the samples that have these labels."""
        page = httpx.get(f"{self.url}/metrics", headers={"x-api-key": api_key}, verify=False, timeout=30)
        families = text_string_to_metric_families(page.raise_for_status().text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def _forebay(
    arguments: list[object],
    address: str,
    env: Mapping[str, str] | None,
    python: object,
    root: Path,
    output: int | None = None,
) -> Iterator[Running]:
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        command = [str(each) for each in (python, "-m", "gateway", *arguments)]
        process = subprocess.Popen(
            command, stdout=output or log, stderr=output or log, cwd=root, env={**os.environ, **(env or {})}
        )
        try:
            yield Running(process, Path(log.name), address)
        finally:
            process.terminate()
            try:
                process.wait(45)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def serve(
    *flags: object,
    wait: bool = True,
    env: Mapping[str, str] | None = None,
    python: object = sys.executable,
    root: Path = ROOT,
    output: int | None = None,
) -> Iterator[Running]:
    """`forebay serve` on a free port. Without `wait` it answers /health, and may not be ready.

    `output` is a descriptor to write to in place of the log, and needs `wait=False`.
    """
    port = 0 if wait else free_port()
    address = f"http://127.0.0.1:{port}"
    with _forebay(["serve", "--port", port, *flags], address, env, python, root, output) as server:
        if wait:
            server.address = server.wait_for_log(r"Forebay is ready at (\S+) ")[1]
        else:
            wait_until(lambda: server.process.poll() is not None or answers(server.url), START_TIMEOUT_S)
        yield server


@contextmanager
def scheduler(
    *flags: object,
    address: str | None = None,
    wait: bool = True,
    env: Mapping[str, str] | None = None,
    python: object = sys.executable,
    root: Path = ROOT,
) -> Iterator[Running]:
    """`forebay scheduler`, by default on an ipc socket of its own."""
    with tempfile.TemporaryDirectory() as folder:
        address = address or f"ipc://{folder}/scheduler"
        with _forebay(["scheduler", "--bind", address, *flags], address, env, python, root) as running:
            if wait:
                running.wait_for_log("The scheduler is ready")
            yield running


def answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", verify=False).is_success
    except httpx.TransportError:
        return False
