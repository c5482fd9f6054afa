"""What others feel while the gateway works hard or refuses."""

import itertools
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from starlette.types import Receive, Scope, Send

from loadtest.servers import ROOT, Running, answers, free_port, wait_until
from loadtest.speed import bodies
from loadtest.speed.client import Connection, post, stream_together
from loadtest.speed.measure import forebay, interleave
from loadtest.speed.rows import Row, Sample, cost

BYSTANDERS, BYSTANDER_TOKENS, STEP_MS = 8, 300, 10
RUNNING, REPLY_TOKENS, OFFER_S = 4, 10, 6


def bystanders(rounds: int) -> Iterator[Row]:
    # More distinct bodies than the memory holds, so that each is cold every time.
    cold = [post(bodies.agent(950_000, seed)) for seed in range(40)]

    def gaps_ms(server: Running) -> list[float]:
        with ExitStack() as stack:
            connections = [stack.enter_context(Connection(server.url)) for _ in range(BYSTANDERS)]
            stream_together(connections, post(bodies.with_tools(BYSTANDER_TOKENS)))
        return [1000 * (b - a) for each in connections for a, b in itertools.pairwise(each.arrivals[2:])]

    def send_cold(server: Running, stop: threading.Event) -> None:
        with Connection(server.url) as connection:
            while not stop.is_set():
                connection.round_trip(next(requests))

    quiet, busy, requests = Sample(), Sample(), itertools.cycle(cold)
    with forebay("--sim-token-ms", STEP_MS) as server, ThreadPoolExecutor() as pool:
        for _ in range(max(1, rounds // 8)):
            quiet.values += gaps_ms(server)
            sender = pool.submit(send_cold, server, stop := threading.Event())
            try:
                busy.values += gaps_ms(server)
            finally:
                stop.set()
            sender.result()
        if server.metric("forebay_resumed_conversations_total"):
            raise RuntimeError("a request that was meant to be cold was resumed")
    work = "Gaps in 8 streams beside cold 950k requests, against none"
    yield Row(work, busy, quiet, busy.median - quiet.median, 10, at_least=False, suffix=" ms")
    busy, quiet = Sample([max(busy.values)]), Sample([max(quiet.values)])
    yield Row(
        "The worst of those gaps", busy, quiet, busy.median - quiet.median, 50, at_least=False, suffix=" ms"
    )


async def only_read(scope: Scope, receive: Receive, send: Send) -> None:
    """The least that any ASGI server can do with a body."""
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


@contextmanager
def _reader() -> Iterator[Running]:
    port = free_port()
    flags = ["--port", str(port), "--lifespan", "off", "--log-level", "error"]
    # As in a gateway, or this server alone would fault each body's pages in anew.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}
    with subprocess.Popen(
        [sys.executable, "-m", "uvicorn", f"{__name__}:only_read", *flags], cwd=ROOT, env=env
    ) as process:
        try:
            wait_until(lambda: answers(f"http://127.0.0.1:{port}"))
            yield Running(process, Path(), f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def overload(rounds: int) -> Iterator[Row]:
    limits = ["--max-running-requests", RUNNING, "--max-queued-requests", RUNNING, "--sim-token-ms", STEP_MS]
    with forebay(*limits) as server:
        with _reader() as reader, ExitStack() as stack:
            for _ in range(2 * RUNNING):
                stack.enter_context(Connection(server.url)).begin(post(bodies.with_tools(10**5)))
            wait_until(lambda: server.metric("forebay_scheduler_queued_requests") == RUNNING)
            request = post(bodies.agent(950_000, seed=0))
            refusing, reading = interleave([server, reader], [[request] * 2] * 3 * rounds, expect=(200, 503))
            if server.metric("forebay_refusals_total", cause="overloaded") != 3 * rounds:
                raise RuntimeError("a request was not refused")
        yield cost("Refusing a 950k request, against only reading it", refusing, reading, 1.5)

        capacity = RUNNING / (REPLY_TOKENS * STEP_MS / 1000)
        request = post(bodies.agent(100_000, seed=0) | {"max_tokens": REPLY_TOKENS})
        accepted = [_accepted_per_s(server, request, times * capacity) for times in (1, 2, 10)]
    flooded, peak = Sample(accepted[-1:], "a second"), Sample([max(accepted)], "a second")
    work = "100k requests accepted at ten times overload, against the peak"
    yield Row(work, flooded, peak, flooded.median / peak.median, 0.9, at_least=True)


def _accepted_per_s(server: Running, request: bytes, offered_per_s: float) -> float:
    started, slots = time.perf_counter(), iter(range(round(offered_per_s * OFFER_S)))

    def client(_: int) -> int:
        accepted = 0
        with Connection(server.url) as connection:
            for slot in slots:
                time.sleep(max(0, started + slot / offered_per_s - time.perf_counter()))
                connection.round_trip(request, expect=(200, 503))
                accepted += connection.status == 200
        return accepted

    with ThreadPoolExecutor(8 * RUNNING) as pool:
        accepted = sum(pool.map(client, range(8 * RUNNING)))
    elapsed = time.perf_counter() - started
    if elapsed > 1.15 * OFFER_S:
        raise RuntimeError(f"the client could not offer {offered_per_s:g} requests a second")
    return accepted / elapsed
