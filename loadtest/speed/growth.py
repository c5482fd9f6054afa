"""Time and memory for each token, as prompts and replies grow. Each size gets a new gateway."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from loadtest.servers import Running
from loadtest.speed import bodies
from loadtest.speed.client import Connection, post
from loadtest.speed.measure import Row, Sample, cost, cpu_s, forebay
from loadtest.workload import Corpus

FLAT = 1.25
CALL = (
    '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n<｜DSML｜parameter name="text" string="true">'
)


def _kib(server: Running, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    assert found
    return int(found[1])


def _per_token(tokens: int, requests: Sequence[bytes], *flags: object) -> tuple[Sample, Sample]:
    """CPU time over all requests, and the rise of the resident memory's peak during the first."""
    cpu = Sample(unit="ns")
    with forebay(*flags) as server, Connection(server.url) as connection:
        connection.round_trip(post(bodies.agent(10_000, seed=999)))
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
        resting = _kib(server, "VmRSS")
        for request in requests:
            before = cpu_s(server)
            connection.round_trip(request)
            cpu.values.append((cpu_s(server) - before) * 1e9 / tokens)
            if len(cpu.values) == 1:
                # Memory is counted in whole pages, so no rise means less than one.
                memory = Sample([max(4, _kib(server, "VmHWM") - resting) * 1024 / tokens], "bytes")
    return cpu, memory


def _rows(work: str, small: tuple[Sample, Sample], large: tuple[Sample, Sample]) -> Iterator[Row]:
    yield cost(f"CPU a token, {work}", large[0], small[0], FLAT)
    yield cost(f"Memory a token, {work}", large[1], small[1], FLAT)


def growth(rounds: int) -> Iterator[Row]:
    count = max(3, rounds // 4)
    small, large = (
        _per_token(
            tokens, [post(bodies.agent(tokens, seed)) for seed in range(count)], "--shadow-check-rate", 0
        )
        for tokens in (100_000, 1_000_000)
    )
    yield from _rows("prompt of 1M against 100k", small, large)

    with tempfile.NamedTemporaryFile("w") as script:
        print(json.dumps({"text": CALL + Corpus(0).take(800_000)}), file=script, flush=True)
        for work, flags in (("reply", []), ("tool argument", ["--sim-replies", script.name])):
            # Paced, so that both lengths are read a token at a time.
            small, large = (
                _per_token(tokens, [post(bodies.with_tools(tokens))] * times, "--sim-token-ms", 0.1, *flags)
                for tokens, times in ((1000, count), (100_000, 1))
            )
            yield from _rows(f"{work} of 100k against 1k", small, large)
