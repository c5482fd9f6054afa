"""Requests that wait for their constraint to be checked, and the verdicts on those seen lately."""

import asyncio
import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TypeAlias

from msgspec.structs import replace

from scheduler_bridge.capacity import is_past_share
from scheduler_bridge.engines.interface import Engine
from scheduler_bridge.grammars.client import Grammars
from scheduler_bridge.grammars.errors import BadGrammar, DoesNotCompile
from scheduler_bridge.grammars.parts import subject_of
from scheduler_bridge.protocol import Constraint, Refused
from scheduler_bridge.server.queue import QueuedRequest

logger = logging.getLogger("forebay.scheduler")

MAX_SPEC_CHARS = 8 * 2**20  # twice the text of the longest context
MAX_RUNNING, MAX_RUNNING_PER_OWNER = 4, 2
MAX_WAITING, MAX_WAITING_BYTES = 256, 256 * 2**20
MAX_VERDICTS_BYTES, VERDICT_BYTES = 64 * 2**20, 1024
NOT_CHECKED = "the schema could not be checked; try again"

Answer: TypeAlias = Callable[[QueuedRequest, Refused | None], None]


def trial_grammars(engine: Engine) -> Grammars | None:
    """The engine's, with their helper started. An attached engine's scheduler may lack xgrammar."""
    if not (engine.grammars and "constraints" in engine.info.capabilities and find_spec("xgrammar")):
        return None
    engine.grammars.start()
    return engine.grammars


@dataclass(eq=False)
class _Check:
    """One owner's requests that have the same constraint."""

    owner: str
    constraint: Constraint
    entries: set[QueuedRequest] = field(default_factory=set)
    abandoned: threading.Event = field(default_factory=threading.Event)
    has_started: bool = False


class ConstraintChecks:
    """Checks constraints on a few threads, of which no owner gets all. Used only from the server's loop.

    Requests with equal constraints leave with the same object, so a batch holds its schema once.
    """

    def __init__(self, engine: Engine, grammars: Grammars | None, answer: Answer) -> None:
        """`answer` is called once for each request that is added and not removed."""
        self.entries: dict[str, QueuedRequest] = {}
        self._engine, self._grammars, self._answer = engine, grammars, answer
        self._threads = ThreadPoolExecutor(MAX_RUNNING, thread_name_prefix="constraints")
        self._checks: dict[tuple[str, Constraint | None], _Check] = {}  # oldest first
        self._running: Counter[str] = Counter()  # by owner, with abandoned checks that have yet to return
        # Each constraint's shared object, and its problem if it has one. Least recently used first.
        self._verdicts: OrderedDict[Constraint, tuple[Constraint, str | None]] = OrderedDict()
        self._verdicts_bytes = 0

    def add(self, entry: QueuedRequest) -> None:
        request, constraint = entry.request, entry.request.constraint
        assert constraint
        if len(constraint.spec) > MAX_SPEC_CHARS:
            problem = f"{subject_of(constraint)} has more than {MAX_SPEC_CHARS} characters"
            self._answer(entry, Refused(request.id, "invalid", problem))
        elif constraint in self._verdicts:
            self._verdicts.move_to_end(constraint)
            self._conclude(entry, *self._verdicts[constraint])
        elif full := self._why_full(request.owner, constraint):
            self._answer(entry, Refused(request.id, "full", full))
        else:
            check = self._checks.setdefault((request.owner, constraint), _Check(request.owner, constraint))
            entry.request = replace(request, constraint=check.constraint)
            check.entries.add(entry)
            self.entries[request.id] = entry
            self._start_next()

    def remove(self, entry: QueuedRequest) -> None:
        """A check stops when its last request leaves."""
        del self.entries[entry.request.id]
        key = entry.request.owner, entry.request.constraint
        self._checks[key].entries.remove(entry)
        if not self._checks[key].entries:
            self._checks.pop(key).abandoned.set()

    def _why_full(self, owner: str, constraint: Constraint) -> str | None:
        requests, sizes = Counter({owner: 1}), Counter({owner: len(constraint.spec)})
        for check in self._checks.values():
            requests[check.owner] += len(check.entries)
            sizes[check.owner] += len(check.constraint.spec)
        for held, limit, unit in ((requests, MAX_WAITING, "schemas"), (sizes, MAX_WAITING_BYTES, "bytes")):
            if is_past_share(held.total(), held[owner], limit, len(held)):
                return f"more than {limit} {unit} are waiting to compile; try again shortly"
        return None

    def _start_next(self) -> None:
        """The owner with the fewest running checks goes first; among equals, the one served least lately."""
        while self._running.total() < MAX_RUNNING:
            waiting = (each for each in self._checks.values() if not each.has_started)
            check = min(waiting, key=lambda each: self._running[each.owner], default=None)
            if check is None or self._running[check.owner] >= MAX_RUNNING_PER_OWNER:
                return
            check.has_started = True
            self._running[check.owner] += 1
            done = asyncio.get_running_loop().run_in_executor(self._threads, self._find_problem, check)
            done.add_done_callback(partial(self._checked, check))

    def _find_problem(self, check: _Check) -> str | None:
        constraint, named = check.constraint, None
        if self._grammars:
            try:
                self._grammars.check(constraint, check.abandoned)
            except DoesNotCompile as error:
                named = str(error)  # another engine may have a newer xgrammar, so it has the last word
            except BadGrammar as error:
                return str(error)
            if self._grammars.keeps_compiled:
                return named
        try:
            self._engine.check(constraint)  # in this process, so it gets only what was harmless in the trial
        except ValueError as error:
            return named or str(DoesNotCompile(subject_of(constraint), str(error)))
        return None

    def _checked(self, check: _Check, done: asyncio.Future[str | None]) -> None:
        self._running -= Counter([check.owner])
        failure = None if done.cancelled() else done.exception()
        if not check.abandoned.is_set():
            del self._checks[check.owner, check.constraint]
        for key in [key for key in self._checks if key[0] == check.owner]:
            self._checks[key] = self._checks.pop(key)
        self._start_next()
        if failure and not check.abandoned.is_set():
            logger.error("a constraint could not be checked: %r", failure.__cause__ or failure)
        elif not (failure or done.cancelled()):
            self._remember(check.constraint, done.result())
        for entry in check.entries:
            del self.entries[entry.request.id]
        for entry in check.entries:
            if failure:
                self._answer(entry, Refused(entry.request.id, "full", NOT_CHECKED))
            else:
                self._conclude(entry, check.constraint, done.result())

    def _conclude(self, entry: QueuedRequest, shared: Constraint, problem: str | None) -> None:
        entry.request = replace(entry.request, constraint=shared)
        self._answer(entry, Refused(entry.request.id, "invalid", problem) if problem else None)

    def _remember(self, constraint: Constraint, problem: str | None) -> None:
        if constraint not in self._verdicts:
            self._verdicts[constraint] = constraint, problem
            self._verdicts_bytes += len(constraint.spec) + VERDICT_BYTES
        while self._verdicts_bytes > MAX_VERDICTS_BYTES:
            self._verdicts_bytes -= len(self._verdicts.popitem(last=False)[0].spec) + VERDICT_BYTES
