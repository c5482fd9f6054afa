"""How long each costly body holds a gateway's loop, and how much memory it takes: `python -m loadtest.costs`.

The app runs in this process, in front of a `sim` scheduler. A task wakes every millisecond, and the hold is
the most CPU time that the process used between two wakings, so other programs on the machine barely matter.
The best of a few runs counts, because a tokenizer's threads add to that time without holding the loop.
Memory is the growth of the resident set at its peak, with the body itself. Linux only.
"""

import argparse
import asyncio
import ctypes
import gc
import re
import time
from pathlib import Path
from typing import NamedTuple

import uvloop
from starlette.types import Message

from gateway.app import App
from gateway.settings.fields import GatewaySettings
from loadtest.costly_bodies import BODIES
from loadtest.servers import scheduler
from loadtest.v4_folder import v4_folder

MAX_HOLD_MS = 100
CHUNK_BYTES = 256 * 1024


class Cost(NamedTuple):
    hold_ms: float
    cpu_ms: float
    peak_bytes: int
    status: int


async def post(app: App, path: str, body: bytes) -> int:
    starts, sent = iter(range(0, len(body), CHUNK_BYTES)), []

    async def receive() -> Message:
        if (at := next(starts, None)) is None:
            await asyncio.Event().wait()  # the client never leaves
        assert at is not None
        await asyncio.sleep(0)
        end = at + CHUNK_BYTES
        return {"type": "http.request", "body": body[at:end], "more_body": end < len(body)}

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": path, "headers": headers}, receive, send)
    return int(sent[0]["status"])


def _memory_bytes(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


async def measure(app: App, path: str, body: bytes) -> Cost:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, hold_s = _memory_bytes("VmRSS"), 0.0
    began = last = time.process_time()
    request = asyncio.create_task(post(app, path, body))
    while not request.done():
        await asyncio.sleep(0.001)
        hold_s, last = max(hold_s, time.process_time() - last), time.process_time()
    return Cost(1000 * hold_s, 1000 * (last - began), _memory_bytes("VmHWM") - resident, request.result())


async def report(address: str, only: str, runs: int) -> bool:
    # Without a history, or every run but the first would find its tools decoded.
    settings = GatewaySettings(
        model=str(v4_folder()),
        scheduler=(address,),
        request_log="off",
        shadow_check_rate=0,
        max_history_bytes=1,
    )
    app, is_within = App(settings), True
    gc.freeze()  # as a worker does
    gc.set_threshold(5000)
    print("| Body | MB | Status | Longest hold, ms | CPU, ms | Memory, MB | Times the body |")
    print("|---|---|---|---|---|---|---|")
    async with app.services.running(app):
        await app.services.models.default.fleet.became_ready.wait()
        for name, costly in BODIES.items():
            if only not in name:
                continue
            body = costly.write().encode()
            costs = [await measure(app, costly.path, body) for _ in range(runs)]
            hold_ms, cpu_ms, peak, status = map(min, zip(*costs, strict=True))
            is_within &= hold_ms <= MAX_HOLD_MS and status == costly.status
            times = f"{peak / len(body):.1f}" if len(body) > 1e6 else ""
            cells = name, f"{len(body) / 1e6:.1f}", status, round(hold_ms), round(cpu_ms), round(peak / 1e6)
            print("|", " | ".join(map(str, (*cells, times))), "|", flush=True)
    return is_within


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the bodies whose names hold this text")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with scheduler("--model", v4_folder(), "--engine", "sim") as running:
        raise SystemExit(not uvloop.run(report(running.address, options.only, options.runs)))


if __name__ == "__main__":
    main()
