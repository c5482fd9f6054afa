"""Time and memory for each token, as prompts and replies grow. Each size gets a new gateway."""

import json
import mmap
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from loadtest.servers import Running
from loadtest.speed import bodies
from loadtest.speed.client import Connection, post
from loadtest.speed.measure import cpu_s, forebay, in_turns
from loadtest.speed.rows import Row, Sample, cost
from loadtest.workload import Corpus

FLAT = 1.25
CALL = (
    '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n<｜DSML｜parameter name="text" string="true">'
)


def _kib(server: Running, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    assert found
    return int(found[1])


def _rows(
    work: str, sizes: tuple[int, int], request: Callable[[int, int], bytes], rounds: int, *flags: object
) -> Iterator[Row]:
    """CPU time over all rounds, and the rise of the resident memory's peak during the first."""
    cpu, memory = [Sample(unit="ns") for _ in sizes], [Sample(unit="bytes") for _ in sizes]
    with ExitStack() as stack:
        servers = [stack.enter_context(forebay("--shadow-check-rate", 0, *flags)) for _ in sizes]
        connections = [stack.enter_context(Connection(server.url)) for server in servers]
        for connection in connections:
            connection.round_trip(post(bodies.agent(10_000, seed=999)))
        for number in range(rounds):
            for side in in_turns(len(sizes), number):
                server, tokens = servers[side], sizes[side]
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
                data, resting, before = request(tokens, number), _kib(server, "VmRSS"), cpu_s(server)
                connections[side].round_trip(data)
                cpu[side].values.append((cpu_s(server) - before) * 1e9 / tokens)
                if not number:
                    memory[side].values.append((_kib(server, "VmHWM") - resting) * 1024 / tokens)
    yield cost(f"CPU a token, {work}", cpu[1], cpu[0], FLAT)
    # Memory is counted in whole pages, so no rise means less than one.
    ratio = memory[1].median / max(memory[0].median, mmap.PAGESIZE / sizes[0])
    yield Row(f"Memory a token, {work}", memory[1], memory[0], ratio, FLAT, at_least=False)


def growth(rounds: int) -> Iterator[Row]:
    def prompt(tokens: int, seed: int) -> bytes:
        return post(bodies.agent(tokens, seed))

    def reply(tokens: int, _: int) -> bytes:
        return post(bodies.with_tools(tokens))

    yield from _rows("prompt of 1M against 100k", (100_000, 1_000_000), prompt, max(3, rounds // 4))
    with tempfile.NamedTemporaryFile("w") as script:
        print(json.dumps({"text": CALL + Corpus(0).take(800_000)}), file=script, flush=True)
        for work, flags in (("reply", []), ("tool argument", ["--sim-replies", script.name])):
            paced = ["--sim-token-ms", "0.1", *flags]  # so that both lengths are read a token at a time
            yield from _rows(
                f"{work} of 100k against 1k", (1000, 100_000), reply, max(3, rounds // 8), *paced
            )
