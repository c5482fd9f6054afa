"""Mixed requests against one gateway and two `sim` schedulers, with bursts and killed schedulers.

    python -m loadtest.soak [--requests 100000] [--seed 0]

The faults of `soak_faults.py` follow; `--requests 0` runs only those. It exits with status 1, and
keeps the evidence, if any promise is broken.
"""

import argparse
import asyncio
import json
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import uvloop

from loadtest import servers
from loadtest.soak_client import Client, fault_in
from loadtest.soak_faults import FaultSoak
from loadtest.soak_requests import CHAT, KEYS, MAX_BODY_BYTES, ORDINARY, Requests
from loadtest.v4_folder import v4_folder

STEADY_CLIENTS, BURST_CLIENTS = 16, 96  # the schedulers hold 48 requests together
ROUNDS = 10  # each has one burst, and then one kill
ANSWER_TIMEOUT_S = 180
MAX_GROWTH = 1.05  # of the peak memory, from the second quarter of the run to the last
MIN_REQUESTS_FOR_MEMORY = 20_000  # a shorter run ends before its caches are full
IDLE_GAUGES = (
    "requests_in_flight",
    "body_bytes_in_flight",
    "scheduler_running_requests",
    "scheduler_queued_requests",
    "scheduler_queued_tokens",
)
_CALL = '<｜DSML｜invoke name="read">\n<｜DSML｜parameter name="path" string="true">b.py</｜DSML｜parameter>'
REPLIES = (
    "Let me see.</think>It does nothing 🙂",
    f"I need more.</think><｜DSML｜tool_calls>\n{_CALL}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    f"<｜DSML｜tool_calls>\n{_CALL}",
)


class Soak:
    def __init__(self, stack: ExitStack, folder: Path, total: int, seed: int) -> None:
        self.outcomes: Counter[tuple[str, int]] = Counter()
        self.faults: list[str] = []
        self.memory: list[int] = []  # the gateway's, at each hundredth of the run
        self._stack, self._folder, self._total = stack, folder, total
        self._requests = Requests(seed)
        self._sent = 0
        (folder / "replies").write_text("\n".join(json.dumps({"text": text}) for text in REPLIES))
        keys = "".join(f'[keys.{name}]\nkey = "{name}"\ncache_group = "{name}"\n' for name in KEYS)
        (folder / "keys").write_text(keys + "max_concurrent_requests = 1\n")
        self._schedulers = [self._start_scheduler(f"ipc://{folder}/{name}") for name in "ab"]
        self.gateway = stack.enter_context(
            servers.serve(
                *("--model", v4_folder(), "--api-keys-file", folder / "keys", "--max-output-tokens", 64),
                *("--max-body-bytes", MAX_BODY_BYTES, "--max-history-bytes", "8Mi"),
                *(f"--scheduler={scheduler.address}" for scheduler in self._schedulers),
            )
        )
        self._process = psutil.Process(self.gateway.process.pid)

    def metric(self, name: str, **labels: str) -> float:
        return self.gateway.metric(f"forebay_{name}", KEYS[0], **labels)

    def run(self) -> None:
        self._await_schedulers()
        open_files = self._count_descriptors()
        uvloop.run(self._load())
        self._await_schedulers()
        with suppress(TimeoutError):
            servers.wait_until(lambda: not any(map(self.metric, IDLE_GAUGES)))
        self.faults += [f"{name} stays above zero" for name in IDLE_GAUGES if self.metric(name)]
        if (leaked := self._count_descriptors() - open_files) > 2:
            self.faults.append(f"{leaked} more files are open than at the start")
        if not httpx.post(
            self.gateway.url + CHAT, json=ORDINARY[CHAT], headers={"x-api-key": KEYS[-1]}
        ).is_success:
            self.faults.append("the limited key has not got its permit back")
        time.sleep(1)  # for the last lines
        log = self.gateway.log()
        logged = Counter(re.findall(r'"request_id":"soak-(\d+)"', log))
        if strays := [number for number in range(self._total) if logged[str(number)] != 1]:
            self.faults.append(f"{len(strays)} requests lack their one log line, first {strays[0]}")
        if not self.metric("refusals_total", cause="overloaded") or not self.metric("moved_requests_total"):
            self.faults.append("the run met no overload, or moved no stream; make it longer")
        if "Traceback" in log:
            self.faults.append("the gateway's log has a traceback")
        for scheduler in self._schedulers:
            self._check_alive(scheduler)
        if self._total >= MIN_REQUESTS_FOR_MEMORY and max(self.memory[75:]) > MAX_GROWTH * max(
            self.memory[25:50]
        ):
            self.faults.append("the gateway's memory grows")
        (self._folder / "gateway.log").write_text(log)

    def _count_descriptors(self) -> int:
        """Less one for each SQLite file, which is opened at its first use and then stays open."""
        databases = {file.path for file in self._process.open_files() if ".sqlite" in file.path}
        return self._process.num_fds() - len(databases)

    async def _load(self) -> None:
        await asyncio.gather(self._kill_schedulers(), *map(self._client, range(BURST_CLIENTS)))

    async def _client(self, index: int) -> None:
        client = Client(urlsplit(self.gateway.url).port or 0)
        while (number := self._sent) < self._total:
            in_burst = index >= STEADY_CLIENTS
            if in_burst and number * ROUNDS / self._total % 1 > 0.1:
                client.close()
                await asyncio.sleep(0.2)
                continue
            self._sent += 1
            if number * 100 >= len(self.memory) * self._total:
                self.memory.append(self._process.memory_info().rss)
            request = self._requests.long() if in_burst else self._requests.next()
            request_id = f"soak-{number}"
            try:
                answer = await asyncio.wait_for(client.send(request, request_id), ANSWER_TIMEOUT_S)
                self.outcomes[request.kind, answer.status] += 1
                fault = fault_in(answer, request, request_id)
                if answer.status == 503:
                    await asyncio.sleep(0.2)
            except OSError as error:
                client.close()
                fault = f"no answer ({error!r})"
            if fault:
                self.faults.append(f"{request_id}, {request.kind}, {request.path}: {fault}")
                (self._folder / f"{request_id}.body").write_bytes(request.body)
        client.close()

    async def _kill_schedulers(self) -> None:
        """One in each round, so that its streams move to the other. In every third round, both."""
        for round_ in range(ROUNDS):
            while self._sent < (round_ + 0.3) * self._total / ROUNDS:
                await asyncio.sleep(0.05)
            if self._sent == self._total:
                return
            for index in (0, 1) if round_ % 3 == 2 else (round_ % 2,):
                victim = self._schedulers[index]
                self._check_alive(victim)
                victim.process.kill()
                victim.process.wait()
                self._schedulers[index] = self._start_scheduler(victim.address)
            await asyncio.to_thread(self._await_schedulers)
            print(
                f"{self._sent} sent, {len(self.faults)} faults, {self.memory[-1] / 2**20:.0f} MiB", flush=True
            )

    def _start_scheduler(self, address: str) -> servers.Running:
        return self._stack.enter_context(
            servers.scheduler(
                *("--model", v4_folder(), "--context-length", 16384, "--cache-tokens", "1M"),
                *("--engine", "sim", "--sim-replies", self._folder / "replies", "--sim-token-ms", 1),
                *("--max-running-requests", 16, "--max-queued-requests", 8),
                address=address,
                wait=False,
            )
        )

    def _await_schedulers(self) -> None:
        for scheduler in self._schedulers:
            scheduler.wait_for_log("The scheduler is ready")
        servers.wait_until(lambda: self.metric("scheduler_up") == 2)

    def _check_alive(self, scheduler: servers.Running) -> None:
        if scheduler.process.poll() is not None or "Traceback" in scheduler.log():
            self.faults.append(f"a scheduler failed by itself:\n{scheduler.log()[-3000:]}")


def run_load(folder: Path, requests: int, seed: int) -> list[str]:
    started = time.monotonic()
    with ExitStack() as stack:
        soak = Soak(stack, folder, requests, seed)
        soak.run()
        for (kind, status), count in sorted(soak.outcomes.items()):
            print(f"{kind:22}{status or 'left':>5}{count:>8}")
        for cause in ("overloaded", "unavailable"):
            print(f"refused as {cause}: {soak.metric('refusals_total', cause=cause):.0f}")
        for name in ("moved_requests", "stream_errors", "resumed_conversations"):
            print(f"{name.replace('_', ' ')}: {soak.metric(f'{name}_total'):.0f}")
    peaks = [f"{max(soak.memory[start : start + 25], default=0) / 2**20:.0f}" for start in range(0, 100, 25)]
    print(f"the gateway's peak memory in each quarter: {', '.join(peaks)} MiB")
    print(f"{requests} requests in {time.monotonic() - started:.0f} s, {len(soak.faults)} faults", flush=True)
    return soak.faults


def run_faults(folder: Path, seed: int) -> list[str]:
    soak = FaultSoak(folder, seed)
    try:
        soak.run()
    except (TimeoutError, httpx.HTTPError):
        soak.faults.append(f"the gateway did not recover:\n{traceback.format_exc()}")
    print("the paced stream's longest gap:")
    for fault, gap_s in soak.longest_gaps_s.items():
        print(f"{fault:22}{1000 * gap_s:>10.0f} ms")
    return soak.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="forebay-soak-"))
    faults = run_load(folder, arguments.requests, arguments.seed) if arguments.requests else []
    faults = faults[:50] + run_faults(folder, arguments.seed)[:50]
    if faults:
        sys.exit("\n".join([*faults, f"The bodies and the gateways' logs are in {folder}"]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
