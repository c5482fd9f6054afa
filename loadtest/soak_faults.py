"""The soak's second part: one fault after another, beside a paced stream whose longest gap is reported."""

import asyncio
import itertools
import re
import resource
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import uvloop

from loadtest import servers
from loadtest.costly_bodies import BODIES
from loadtest.faults import LogPipe, frozen, idle_connections, lowered_limit
from loadtest.paced_stream import PATIENCE_S, PacedStream
from loadtest.soak_client import Client, fault_in
from loadtest.soak_requests import CHAT, KEYS, ORDINARY, Requests
from loadtest.v4_folder import v4_folder
from scheduler_bridge.protocol import SILENCE_LIMIT_S

CLIENTS = 4
FAULT_S, FREEZE_S = 4.0, SILENCE_LIMIT_S + 2
PROBE_S = 1.0
MAX_GAP_S = 5.0  # beyond the length of a freeze
FEW_DESCRIPTORS, FROZEN_SCHEDULER, FROZEN_GATEWAY = "few descriptors", "frozen scheduler", "frozen gateway"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRAMMARS = (
    {"regex": "((.?){100}){100}"},  # compiles at once, and each mask is slow
    *[{"json_schema": r'{"type": "string", "pattern": "^(\\w+\\s?){1,100}$"}'}] * 2,  # slow to compile
    {"json_schema": '{"type": "string", "pattern": "' + "(" * 100_000 + "a" + ")" * 100_000 + '"}'},
)


class FaultSoak:
    """A gateway with default limits and two `sim` schedulers, under light load while faults come and go."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.longest_gaps_s: dict[str, float] = {}
        self.faults: list[str] = []
        self._folder = folder
        self._requests = Requests(seed)
        self._answered: list[str] = []
        self._fault = ""  # the one that is being inflicted
        self._is_over = False
        # Without a script, `sim` never ends a reply, and a damaged body may ask for a million tokens.
        self._replies = folder / "fault-replies"
        self._replies.write_text('{"text": "Let me see.</think>It does nothing."}')
        self._keys = folder / "fault-keys"
        self._keys.write_text("".join(f'[keys.{name}]\nkey = "{name}"\n' for name in (*KEYS, "paced")))

    def run(self) -> None:
        with ExitStack() as self._stack:
            self._log = self._stack.enter_context(closing(LogPipe(self._folder / "log-pipe")))
            self._schedulers = [self._start_scheduler(f"ipc://{self._folder}/{name}") for name in "cd"]
            flags = ("--model", v4_folder(), "--api-keys-file", self._keys, "--max-output-tokens", 16)
            addresses = (f"--scheduler={scheduler.address}" for scheduler in self._schedulers)
            self._gateway = self._stack.enter_context(
                servers.serve(*flags, *addresses, wait=False, output=self._log.writer)
            )
            self._port = urlsplit(self._gateway.url).port or 0
            self._await_schedulers()
            with self._mixed_load(), self._paced(self._gateway):
                self._inflict_all()
            self._check_log()
        if find_spec("xgrammar"):
            self._send_grammars()
        else:
            print("no costly grammars were sent: they need the builtin engine")

    def _inflict_all(self) -> None:
        pid = self._gateway.process.pid
        with self._during("no fault"):
            time.sleep(FAULT_S)
        with self._during("stalled log"):
            enough = len(self._answered) + 500  # lines to fill the pipe
            servers.wait_until(lambda: len(self._answered) > enough, PATIENCE_S)
            self._provoke_warning()
            time.sleep(FAULT_S)
        with self._during("closed log"), self._log.closed():
            self._provoke_warning()
            time.sleep(FAULT_S)
        with (
            self._during(FEW_DESCRIPTORS),
            lowered_limit(pid, resource.RLIMIT_NOFILE, psutil.Process(pid).num_fds() + 20),
            idle_connections(self._port, 100),
        ):
            self._schedulers[0].process.kill()
            self._schedulers[0].process.wait()
            self._schedulers[0] = self._start_scheduler(self._schedulers[0].address)
            time.sleep(FAULT_S)
        with self._during(FROZEN_SCHEDULER):
            self._freeze_under_the_stream()
        with self._during(FROZEN_GATEWAY), frozen(pid):
            time.sleep(FREEZE_S)
        for name, costly in BODIES.items():
            body = costly.write().encode()  # beforehand: it holds the GIL, which the stream's reader needs
            with self._stream.during("costly bodies"):
                status = self._post(self._gateway, costly.path, content=body).status_code
            if status != costly.status:
                self.faults.append(f"{name}: status {status}, not {costly.status}")

    def _freeze_under_the_stream(self) -> None:
        """The paced stream may be on either scheduler, and its next reply would avoid a frozen one."""
        for scheduler in self._schedulers * 4:
            with frozen(scheduler.process.pid):
                time.sleep(PROBE_S)
                if self._stream.silence_s > PROBE_S / 2:
                    time.sleep(FREEZE_S - PROBE_S)
                    return
        self.faults.append("no freeze of a scheduler met the paced stream")

    def _send_grammars(self) -> None:
        """`sim` ignores grammars, so these go to a small model on the builtin engine."""
        flags = ("--model", SMALL_MODEL, "--cache-tokens", 8192, "--api-keys-file", self._keys)
        with servers.serve(*flags) as gateway, self._paced(gateway):
            with self._stream.during("no fault, on builtin"):
                time.sleep(FAULT_S)
            with self._stream.during("costly grammars"):
                for grammar in GRAMMARS:
                    with suppress(httpx.TimeoutException):  # then this client has left
                        body = {"text": "A word:", "sampling_params": {"max_new_tokens": 8, **grammar}}
                        status = self._post(gateway, "/generate", FAULT_S, json=body).status_code
                        if status not in (200, 400):
                            self.faults.append(f"{grammar!s:.60}: status {status}")
                body = {"text": "A word:", "sampling_params": {"max_new_tokens": 4, "regex": "yes|no"}}
                if not self._post(gateway, "/generate", key=KEYS[1], json=body).is_success:
                    self.faults.append("another key's grammar was not served after the costly ones")
            if "restarting it" in gateway.log():
                self.faults.append("a grammar ended the scheduler")

    @contextmanager
    def _during(self, fault: str) -> Iterator[None]:
        """Afterwards, wait until all is well again."""
        self._fault = fault
        with self._stream.during(fault):
            yield
            self._await_schedulers()
            self._stream.await_new_reply()
        self._fault = ""
        self._post(self._gateway, CHAT, json=ORDINARY[CHAT]).raise_for_status()

    @contextmanager
    def _paced(self, gateway: servers.Running) -> Iterator[None]:
        with PacedStream(gateway.url, "paced") as self._stream:
            yield
        self.longest_gaps_s |= self._stream.longest_gaps_s
        for fault, gap_s in self._stream.longest_gaps_s.items():
            if gap_s > MAX_GAP_S + FREEZE_S * (fault in (FROZEN_SCHEDULER, FROZEN_GATEWAY)):
                self.faults.append(f"{fault}: the paced stream waited {gap_s:.1f} s")
        # Schedulers drop the requests of a gateway that is silent for so long.
        self.faults += [
            f"the paced stream failed: {each}"
            for each in self._stream.errors
            if not each.startswith(FROZEN_GATEWAY)
        ]

    @contextmanager
    def _mixed_load(self) -> Iterator[None]:
        async def load() -> None:
            await asyncio.gather(self._read_log(), *map(self._client, range(CLIENTS)))

        thread = threading.Thread(target=lambda: uvloop.run(load()))
        thread.start()
        try:
            yield
        finally:
            self._is_over = True
            thread.join()

    async def _client(self, index: int) -> None:
        with closing(Client(self._port)) as client:
            for number in itertools.takewhile(lambda _: not self._is_over, itertools.count()):
                request, request_id, fault = self._requests.next(), f"fault-{index}-{number}", self._fault
                if request.kind == "wrong":  # their statuses follow from the first part's limits
                    continue
                try:
                    answer = await asyncio.wait_for(client.send(request, request_id), PATIENCE_S)
                    problem = fault_in(answer, request, request_id)
                    self._answered += [request_id] if answer.status else []
                except OSError as error:
                    client.close()
                    problem = None if FEW_DESCRIPTORS in (fault, self._fault) else f"no answer ({error!r})"
                if problem:
                    self.faults.append(f"{fault}: {request_id}, {request.kind}, {request.path}: {problem}")
                    (self._folder / f"{request_id}.body").write_bytes(request.body)
                await asyncio.sleep(0.02)

    async def _read_log(self) -> None:
        while not self._is_over:
            if not self._fault.endswith(" log"):
                self._log.read()
            await asyncio.sleep(0.02)

    def _check_log(self) -> None:
        def strays() -> list[str]:
            logged = Counter(re.findall(rb'"request_id":"(fault-[\d-]+)"', bytes(self._log.read())))
            return [each for each in self._answered if logged[each.encode()] != 1]

        with suppress(TimeoutError):
            servers.wait_until(lambda: not strays())
        if found := strays():
            self.faults.append(f"{len(found)} requests lack their one log line, first {found[0]}")
        if b"Traceback" in self._log.data:
            self.faults.append("the gateway's log has a traceback")
        (self._folder / "faults.log").write_bytes(self._log.data)

    def _provoke_warning(self) -> None:
        """The server logs a TLS hello to its plain port, from its loop."""
        with suppress(httpx.TransportError):
            httpx.get(f"https://127.0.0.1:{self._port}", verify=False)

    def _post(
        self,
        gateway: servers.Running,
        path: str,
        timeout_s: float = PATIENCE_S,
        key: str = KEYS[0],
        content: bytes | None = None,
        json: object = None,
    ) -> httpx.Response:
        headers = {"x-api-key": key}
        return httpx.post(
            gateway.url + path, content=content, json=json, headers=headers, timeout=timeout_s, verify=False
        )

    def _start_scheduler(self, address: str) -> servers.Running:
        flags = ("--model", v4_folder(), "--engine", "sim", "--sim-token-ms", 5)
        scheduler = servers.scheduler(*flags, "--sim-replies", self._replies, address=address, wait=False)
        return self._stack.enter_context(scheduler)

    def _await_schedulers(self) -> None:
        """For longer than a heartbeat, because a gateway that has just thawed still believes in its links."""
        for _ in range(3):
            time.sleep(0.5)
            servers.wait_until(lambda: self._gateway.metric("forebay_scheduler_up", KEYS[0]) == 2, PATIENCE_S)
