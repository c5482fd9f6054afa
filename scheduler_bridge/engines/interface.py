"""What an engine offers the scheduler, and the channel between their two threads."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol, TypeAlias

from scheduler_bridge.grammars.client import Grammars
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Ids, Output, Submit


@dataclass(frozen=True, slots=True)
class Start:
    """A checked request that fits the engine's limits. Answer with outputs, the last with a `finish`."""

    request: Submit
    ids: Ids  # read-only


@dataclass(frozen=True, slots=True)
class Cancel:
    """Drop a request, which may have finished already. It needs no further output."""

    id: str


@dataclass(frozen=True, slots=True)
class Flush:
    """Forget cached prefixes, and resolve `done` with whether that was possible."""

    done: Future[bool] = field(default_factory=Future)


@dataclass(frozen=True, slots=True)
class Stop:
    """Release everything and return from `run`."""


Command: TypeAlias = Start | Cancel | Flush | Stop


class Channel:
    """Commands in and outputs out, from any thread. `--max-running-requests` bounds what waits here."""

    def __init__(self, deliver: Callable[[list[Output]], object]) -> None:
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._deliver = deliver
        self.stats = EngineStats()  # the engine replaces this whenever it changes
        self.last_step_at = time.monotonic()

    def put(self, command: Command) -> None:
        self._commands.put(command)

    def receive(self, timeout_s: float | None = 0) -> list[Command]:
        """Every pending command. Waits up to `timeout_s` for the first; without limit for None."""
        commands = []
        try:
            commands.append(self._commands.get(timeout=timeout_s))
            while True:
                commands.append(self._commands.get_nowait())
        except Empty:
            return commands

    def send(self, outputs: list[Output]) -> None:
        """Report one step. An empty one, such as a prefill chunk, still shows that the engine lives."""
        self.last_step_at = time.monotonic()
        if outputs:
            self._deliver(outputs)


class Engine(Protocol):
    """What the scheduler needs of anything that runs a model."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def max_batch_requests(self) -> int | None:
        """Its slots, or None for --max-running-requests of them. The scheduler queues the other requests."""

    @property
    def grammars(self) -> Grammars | None:
        """Where a constraint is tried before `check` sees it: `grammars_for` its model, or nowhere."""

    def why_unable(self, request: Submit) -> str | None:
        """What of a valid request this engine can never serve. Runs on the server's loop."""

    def check(self, constraint: Constraint) -> None:
        """Raise ValueError, with a short reason, if it does not compile. Runs on a helper thread."""

    def run(self, channel: Channel) -> None:
        """Serve on the main thread until `Stop`. Raising means that the engine has died."""
