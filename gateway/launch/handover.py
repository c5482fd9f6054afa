"""`--reuse-port`: leaving a port to a successor that listens on it too, and losing no request on the way.

Three things would lose one. Linux resets the connections that wait at a listener when it closes. A client may
send a request just as we close its kept-alive connection. And a request that began late would meet the end
of the drain early.
"""

import asyncio
import ctypes
import logging
import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gateway.served_models import ServedModels

logger = logging.getLogger("forebay.launch")

TICK_S = 0.1
OTHER_SCHEDULERS_PATIENCE_S = 3.0
HANDSHAKE_S = 0.3  # a round trip to a distant client
MAX_ACCEPTING_S = 5.0
IDLE_S = 2.0  # a client that has been silent for this long is not in the middle of a run of requests

_SO_ATTACH_FILTER = 26
# Classic BPF, run on each TCP header that reaches the socket: (operation, jump if true, if false, operand).
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the byte of flags
    (0x45, 0, 1, 0x02),  # is SYN set?
    (0x06, 0, 0, 0),  # then keep nothing
    (0x06, 0, 0, 0xFFFFFFFF),  # or else all of it
)


def bind(address: tuple[str, int], *, family: socket.AddressFamily) -> socket.socket:
    """A socket that shares its port. It gets no connection before a worker listens on it."""
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


async def await_readiness(models: ServedModels, is_stopping: Callable[[], bool]) -> bool:
    """Wait for a scheduler of the default model, and briefly for all the others, which may be down."""
    if not models.default.fleet.ready:
        logger.info("with --reuse-port, this gateway listens once a scheduler is ready")
    deadline = None
    while not is_stopping():
        if models.default.fleet.ready:
            deadline = deadline or time.monotonic() + OTHER_SCHEDULERS_PATIENCE_S
            have_answered = all(link.welcome for model in models for link in model.fleet.links)
            if have_answered or time.monotonic() > deadline:
                return True
        await asyncio.sleep(TICK_S)
    return False


def longest_handover_s(drain_timeout_s: float) -> float:
    return HANDSHAKE_S + MAX_ACCEPTING_S + 2 * drain_timeout_s + IDLE_S


def ignore_new_connections(listener: socket.socket) -> None:
    """Handshakes that have begun still complete.

    A client that is ignored tries again after a second. By then this listener has closed, and the kernel
    picks the successor's.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
        with suppress(OSError):  # a sandbox may have no socket filters
            description = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)


async def accept_the_rest(listener: socket.socket) -> None:
    """Let the server's loop run until no connection waits at the listener."""
    await asyncio.sleep(HANDSHAKE_S)
    deadline = time.monotonic() + MAX_ACCEPTING_S
    with selectors.DefaultSelector() as waiting:
        waiting.register(listener, selectors.EVENT_READ)
        while waiting.select(0) and time.monotonic() < deadline:
            await asyncio.sleep(0)


async def finish_connections(server: ServerState, timeout_s: float, hurry: Callable[[], bool]) -> None:
    """Serve uvicorn's open connections until they have closed. Each request has `timeout_s` to finish.

    A connection closes after the first response that can still announce it, or once it has been idle.
    So it takes at most one more request, and this takes at most twice `timeout_s`, and `IDLE_S`.
    """
    states: dict[object, tuple[object, float]] = {}  # of each connection, and since when
    # A connection is not among the server's until its TLS handshake is over.
    earliest_end = time.monotonic() + 2 * HANDSHAKE_S
    while not hurry():
        now = time.monotonic()
        is_over = now >= earliest_end
        for connection in list(server.connections):
            assert isinstance(connection, HttpToolsProtocol)
            is_idle = connection.cycle is None or connection.cycle.response_complete
            state = connection.cycle, is_idle
            if connection not in states:
                connection.retire(within=0)
            if connection not in states or states[connection][0] != state:
                states[connection] = state, now
            if now - states[connection][1] < (IDLE_S if is_idle else timeout_s):
                is_over = False
            elif is_idle:
                connection.shutdown()
        if is_over:
            return
        await asyncio.sleep(TICK_S)


def tell_systemd_ready() -> None:
    """Under `Type=notify`, `systemctl start` returns only now, and so the old gateway may be stopped next."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
