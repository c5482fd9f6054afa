"""`forebay serve`: take the port, start the scheduler and the workers, and stop them in order."""

import errno
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace
from prometheus_client.multiprocess import mark_process_dead

from gateway.launch import handover
from gateway.launch.children import Child, exit_on_signals
from gateway.launch.folder import temporary_folder
from gateway.launch.scheduler import run_scheduler
from gateway.launch.worker import run_worker
from gateway.settings.fields import GatewaySettings
from scheduler_bridge import engines, model_files
from scheduler_bridge.addresses import check_address, is_loopback
from scheduler_bridge.errors import StartupError

EXIT_PATIENCE_S = 15


def run(settings: GatewaySettings) -> None:
    exit_on_signals()
    failures: list[StartupError] = []

    def fail(error: StartupError) -> None:
        failures.append(error)
        if len(failures) == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with ExitStack() as stack:
            listener = stack.enter_context(_listen(settings))
            _check_early(settings)
            folder = stack.enter_context(temporary_folder())
            settings = replace(settings, state_dir=settings.state_dir or folder)
            if not settings.scheduler:
                address = f"ipc://{folder}/scheduler"
                check_address("a socket under TMPDIR,", address, None)
                work = partial(run_scheduler, settings, address)
                _start(stack, [Child("scheduler", work, folder, fail)], EXIT_PATIENCE_S)
                settings = replace(settings, scheduler=(address,))
            if settings.workers == 1:
                run_worker(settings, listener, folder, lambda: None)
                return
            metrics = folder / "metrics"
            metrics.mkdir()
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(metrics)
            work = partial(run_worker, settings, listener, folder)
            forget = partial(mark_process_dead, path=metrics)
            workers = [Child("gateway worker", work, folder, fail, forget) for _ in range(settings.workers)]
            if settings.reuse_port:
                patience_s = handover.longest_handover_s(settings.drain_timeout_s) + EXIT_PATIENCE_S
                _start(stack, workers, patience_s, on_terminated=listener.close)
                stack.callback(handover.ignore_new_connections, listener)  # before they are stopped
            else:
                _start(stack, workers, settings.drain_timeout_s + EXIT_PATIENCE_S)
            while True:
                time.sleep(60)  # until a signal
    finally:
        if failures:
            raise failures[0]


def _start(
    stack: ExitStack,
    children: Sequence[Child],
    patience_s: float,
    on_terminated: Callable[[], None] = lambda: None,
) -> None:
    def stop() -> None:
        for child in children:
            child.terminate()
        on_terminated()
        deadline = time.monotonic() + patience_s
        try:
            for child in children:
                child.wait(deadline - time.monotonic())
        finally:  # at the deadline, or at a second Ctrl-C
            for child in children:
                child.kill()

    for child in children:
        child.start()
    stack.callback(stop)


def _check_early(settings: GatewaySettings) -> None:
    """What would otherwise be found by two processes, or after a long download."""
    if not settings.scheduler:
        engines.check_usable(settings)
    model_files.fetch(settings.model, settings.revision)


def _listen(settings: GatewaySettings) -> socket.socket:
    host, port = settings.host, settings.port
    if not (is_loopback(host) or settings.api_key or settings.api_keys_file or settings.allow_open_access):
        raise StartupError(
            f"--host {host} is not loopback: set --api-key, --api-keys-file or --allow-open-access"
        )
    if settings.reuse_port and sys.platform != "linux":
        raise StartupError("--reuse-port needs Linux: other systems do not share a port's connections out")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = (handover.bind if settings.reuse_port else socket.create_server)(
            (host, port), family=family
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        advice = "choose another --port or --host"
        if settings.reuse_port and error.errno == errno.EADDRINUSE:
            advice = "a port is shared only with a gateway that the same user started with --reuse-port"
        raise StartupError(f"cannot listen on {host}:{port} ({reason}); {advice}") from error
    if sys.platform == "linux":
        # Connections inherit this: the kernel closes one whose client has stopped reading.
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.client_timeout_s * 1000)
        )
    return listener
