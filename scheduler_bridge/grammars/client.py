"""The scheduler's side of its grammar processes: trying a grammar, and giving a reply its matcher."""

import os
import random
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from scheduler_bridge.grammars import parts
from scheduler_bridge.grammars.errors import BadGrammar, DoesNotCompile, HelperFailed, OverBudget
from scheduler_bridge.grammars.matcher import Matcher, await_masks
from scheduler_bridge.grammars.messages import DONE, PATIENCE_S, Budget, CompileJob
from scheduler_bridge.grammars.parts import Part, subject_of
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Constraint

MAX_KEPT, MAX_KEPT_BYTES = 32, 2**30
TRIAL_TOKENS = 16
POLL_S = 0.1
_NEVER = threading.Event()


class _Compiled(NamedTuple):
    """A process that holds a compiled grammar. It ends when nothing refers to this any more."""

    connection: Connection
    size_bytes: int


class Grammars:
    """Compiles constraints in other processes, within a budget. Safe to use from several threads."""

    def __init__(self, tokenizer_file: Path, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self.budget = Budget()
        self.keeps_compiled = False  # for an engine that asks for matchers
        self._tokenizer_file, self._vocab_size, self._stop_ids = tokenizer_file, vocab_size, stop_ids
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._kept: OrderedDict[Constraint, _Compiled] = OrderedDict()  # least recently used first
        self._lock = threading.RLock()
        self._recompiling = ThreadPoolExecutor(4, thread_name_prefix="grammars")

    def start(self) -> Connection:
        """Start the helper, unless it runs. It takes seconds to load, and what it is sent meanwhile waits."""
        with self._lock:
            if self._helper is None or self._helper[0].poll() is not None:
                ours, theirs = Pipe()
                arguments = theirs.fileno(), self._tokenizer_file, self._vocab_size, *sorted(self._stop_ids)
                # It forks, so it must have no other threads and no GPU.
                env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-m", "scheduler_bridge.grammars.helper", *map(str, arguments)],
                        env={**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path)},
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,  # Ctrl-C begins a drain, which still needs it
                    )
                self._helper = process, ours
            return self._helper[1]

    def check(self, constraint: Constraint, abandoned: threading.Event = _NEVER) -> None:
        """Raise BadGrammar unless it compiles and gives its first masks within the budget. Blocks."""
        if constraint in self._kept:
            return
        # A trial of the whole sees only how a reply begins, and a costly pattern may lie far behind that.
        self._try_parts(parts.counted_patterns(constraint), OverBudget, abandoned)
        try:
            self._keep(constraint, self._try(constraint, abandoned))
        except BadGrammar as error:
            self._try_parts(parts.schemas(constraint), type(error), abandoned)  # to name the tool
            raise

    def matcher(self, constraint: Constraint) -> Matcher:
        """Never waits. If the grammar must be compiled again, the first mask is late."""
        ours, theirs = Pipe()
        matcher = self._new_matcher(constraint, ours)
        if not self._connect_kept(constraint, theirs):
            self._recompiling.submit(self._connect_anew, constraint, theirs, matcher.closed)
        return matcher

    def _connect_kept(self, constraint: Constraint, connection: Connection) -> bool:
        with self._lock:
            if constraint not in self._kept:
                return False
            self._kept.move_to_end(constraint)
            try:
                send_handle(self._kept[constraint].connection, connection.fileno(), 0)
            except OSError:  # its process has been killed
                del self._kept[constraint]
                return False
        connection.close()
        return True

    def _connect_anew(self, constraint: Constraint, connection: Connection, closed: threading.Event) -> None:
        """On any failure the connection closes, which is how its matcher learns of it."""
        with connection:
            if not (closed.is_set() or self._connect_kept(constraint, connection)):
                compiled = self._compile(constraint, closed)
                send_handle(compiled.connection, connection.fileno(), 0)
                self._keep(constraint, compiled)

    def _try_parts(self, found: Iterable[Part], fault: type[BadGrammar], abandoned: threading.Event) -> None:
        """Raise for the first part that has this fault alone. It gives up after about one budget's time."""
        deadline = time.monotonic() + self.budget.compile_s
        for constraint, subject in found:
            try:
                self._try(constraint, abandoned)
            except BadGrammar as error:
                if isinstance(error, fault):
                    raise error.about(subject) from None
            if time.monotonic() > deadline:
                return

    def _try(self, constraint: Constraint, abandoned: threading.Event) -> _Compiled:
        """Compile it, and follow it for a few tokens that are chosen at random."""
        compiled, choose = self._compile(constraint, abandoned), random.Random(0).choice
        with closing(self._new_matcher(constraint, _fork(compiled.connection))) as matcher:
            for _ in range(TRIAL_TOKENS):
                matcher.ask()
                while not matcher.is_ready():
                    if abandoned.is_set():
                        raise CancelledError
                    await_masks([matcher], POLL_S)
                allowed = np.flatnonzero(matcher.allowed())
                matcher.accept(int(allowed[choose(range(len(allowed)))]))
                if matcher.ended:
                    break
        return compiled

    def _compile(self, constraint: Constraint, abandoned: threading.Event) -> _Compiled:
        budget, deadline = self.budget, time.monotonic() + PATIENCE_S

        def receive() -> bytes:
            while not connection.poll(POLL_S):
                if abandoned.is_set() or time.monotonic() > deadline:
                    connection.close()  # which ends the process
                    raise CancelledError if abandoned.is_set() else HelperFailed
            return connection.recv_bytes()

        try:
            with self._lock:
                connection = _fork(self.start())
            receive()
            connection.send_bytes(msgspec.msgpack.encode(CompileJob(constraint, budget)))
        except (EOFError, OSError) as error:
            raise HelperFailed from error
        try:
            answer = receive()
        except (EOFError, OSError):
            limits = f"{budget.compile_s:g} s and {budget.memory_bytes / 2**30:g} GiB"
            problem = f"it is too deep, or too costly to compile in {limits}; simplify its patterns"
            raise OverBudget(subject_of(constraint), problem) from None
        if not answer.startswith(DONE):
            raise DoesNotCompile(subject_of(constraint), answer[1:].decode(errors="replace"))
        return _Compiled(connection, int(answer[1:]) + len(constraint.spec))

    def _keep(self, constraint: Constraint, compiled: _Compiled) -> None:
        if not self.keeps_compiled:
            return
        with self._lock:
            self._kept[constraint] = compiled
            while len(self._kept) > MAX_KEPT or (
                len(self._kept) > 1 and sum(each.size_bytes for each in self._kept.values()) > MAX_KEPT_BYTES
            ):
                self._kept.popitem(last=False)

    def _new_matcher(self, constraint: Constraint, connection: Connection) -> Matcher:
        subject = subject_of(constraint)
        return Matcher(connection, self._vocab_size, self._stop_ids, subject, self.budget.mask_s)


def grammars_for(files: ModelFiles) -> Grammars:
    """One for each model. Nothing starts until it is used."""
    return _shared(files.folder / "tokenizer.json", files.vocab_size, files.eos_ids)


_shared = cache(Grammars)


def _fork(parent: Connection) -> Connection:
    """A connection to a new child of the process at the other end of `parent`."""
    ours, theirs = Pipe()
    with theirs:
        send_handle(parent, theirs.fileno(), 0)
    return ours
