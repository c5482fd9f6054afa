"""The processes in which xgrammar runs. The scheduler starts the first of them as a program."""

import fcntl
import gc
import os
import re
import resource
import signal
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

import msgspec
import numpy as np
import xgrammar
from transformers import PreTrainedTokenizerFast

from scheduler_bridge.grammars.messages import DONE, FAILED, STARTED, CompileJob
from scheduler_bridge.protocol import Constraint

COMPILER_THREADS, COMPILER_NICENESS = 8, 10  # together they weigh about as much as one ordinary thread
MAX_WHITESPACE = 32  # in one run between JSON tokens; a small model may otherwise never leave it
MAX_REASON_CHARS = 200
SLOW_MASK_S, SLOW_NICENESS = 0.05, 5
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")


def main(descriptor: str, tokenizer_file: str, vocab_size: str, *stop_ids: str) -> None:
    """`vocab_size` may pass the tokenizer's; the extra ids are never allowed."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)  # type: ignore[no-untyped-call]
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        tokenizer, vocab_size=int(vocab_size), stop_token_ids=list(map(int, stop_ids)) or None
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    # A process that waits for a stalled log uses no CPU, so its budget would never end it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    gc.freeze()  # or a collection in a child would copy most of the pages that they share
    _fork_for_each(Connection(int(descriptor)), partial(_compile, vocabulary))
    os._exit(0)


def _fork_for_each(scheduler: Connection, work: Callable[[Connection], None]) -> None:
    """Run `work` in a new process on each socket that the scheduler sends, until it hangs up."""
    while True:
        try:
            descriptor = recv_handle(scheduler)
        except (EOFError, OSError):
            break
        with Connection(descriptor) as connection, suppress(OSError):  # a failed fork closes the socket
            if os.fork() == 0:
                try:
                    scheduler.close()
                    connection.send_bytes(STARTED)
                    work(connection)
                except (RuntimeError, ValueError) as error:
                    reason = " ".join(_LOG_PREFIX.sub("", str(error)[: 4 * MAX_REASON_CHARS]).split())
                    connection.send_bytes(FAILED + reason[:MAX_REASON_CHARS].encode(errors="replace"))
                finally:
                    os._exit(0)
    with suppress(ChildProcessError):
        os.wait()  # for all children, or they would be left to an init process that may not reap them


def _compile(vocabulary: xgrammar.TokenizerInfo, scheduler: Connection) -> None:
    job = msgspec.msgpack.decode(scheduler.recv_bytes(), type=CompileJob)
    _limit_memory(job.budget.memory_bytes)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux a priority belongs to a thread, and passes to those that it starts. So the compiler's threads
    # give way to the engine, and the processes that this one forks for masks do not.
    background = ThreadPoolExecutor(1, initializer=os.nice, initargs=(COMPILER_NICENESS,))
    with _cpu_limit(job.budget.compile_s), _until_hang_up(scheduler), background:
        grammar = background.submit(_compiled, vocabulary, job.constraint).result()
    grown_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib)
    scheduler.send_bytes(DONE + b"%d" % grown_bytes)
    _fork_for_each(scheduler, partial(_follow, grammar, vocabulary.vocab_size, job.budget.mask_s))


def _compiled(vocabulary: xgrammar.TokenizerInfo, constraint: Constraint) -> xgrammar.CompiledGrammar:
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=COMPILER_THREADS)
    if constraint.kind == "json_schema":
        return compiler.compile_json_schema(constraint.spec, max_whitespace_cnt=MAX_WHITESPACE)
    return compiler.compile_structural_tag(constraint.spec)


def _follow(grammar: xgrammar.CompiledGrammar, vocab_size: int, mask_s: float, scheduler: Connection) -> None:
    """Answer each message of new ids with the mask of the ids that may come after them."""
    matcher = xgrammar.GrammarMatcher(grammar)
    bitmask = np.zeros((1, -(-vocab_size // 32)), np.int32)
    while True:
        ids = array("I", scheduler.recv_bytes())
        began = time.process_time()
        with _cpu_limit(mask_s):
            for token in ids:
                if not matcher.accept_token(token):
                    raise ValueError(f"it does not allow id {token} at this place")
            matcher.fill_next_token_bitmask(bitmask)
        if time.process_time() - began > SLOW_MASK_S:  # many such replies must not take the engine's cores
            os.nice(max(0, SLOW_NICENESS - os.nice(0)))
        if not bitmask.any():
            raise ValueError("no text can match it")
        scheduler.send_bytes(DONE + bitmask.tobytes())


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """SIGPROF ends the process, even in the middle of a library call."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _until_hang_up(scheduler: Connection) -> Iterator[None]:
    """SIGIO ends the process if the socket becomes readable. The scheduler sends nothing while it waits."""
    flags = fcntl.fcntl(scheduler, fcntl.F_GETFL)
    fcntl.fcntl(scheduler, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(scheduler, fcntl.F_SETFL, flags | os.O_ASYNC)
    if scheduler.poll():
        raise EOFError
    try:
        yield
    finally:
        fcntl.fcntl(scheduler, fcntl.F_SETFL, flags)


def _limit_memory(more_bytes: int) -> None:
    with suppress(OSError, ValueError):  # not Linux, or the limit is lower already
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more_bytes
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    main(*sys.argv[1:])
