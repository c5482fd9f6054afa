"""The real SGLang and vLLM on a CPU, as `scripts/test-engines` installs them. They listen on loopback."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from loadtest.servers import Running, free_port
from loadtest.v4_folder import CACHE

READY = {"sglang": "The server is fired up", "vllm": "Application startup complete"}  # in the server's log
VLLM_BLOCK_TOKENS = 128


def python(engine: str) -> Path:
    return CACHE / "engines" / engine / "bin" / "python"


def environment(engine: str) -> dict[str, str]:
    """With the variables of its env.sh, which keep it from probing outside addresses."""
    script = 'set -e; . "$0"; env -0'
    listing = subprocess.check_output(
        ["bash", "-c", script, CACHE / "engines" / engine / "env.sh"], text=True
    )
    return {"PYTHONDONTWRITEBYTECODE": ""} | dict(
        entry.split("=", 1) for entry in listing.split("\0") if entry
    )


@contextmanager
def rendezvous(engine: str, ranks: int = 1) -> Iterator[dict[str, str]]:
    """Variables for one launch. Without a file to meet in, SGLang's ranks listen on every interface."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        if ranks > 1:
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
        yield env if engine == "sglang" else {}


def cpu_flags(engine: str, cache_tokens: int, ranks: int = 1) -> list[str]:
    """The engine's own flags for running on a CPU, with a cache of this size."""
    if engine == "sglang":
        cpu = "--device cpu --attention-backend torch_native --sleep-on-idle"
        return f"{cpu} --max-total-tokens {cache_tokens} --dp-size {ranks}".split()
    cpu = "--enforce-eager --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 268435456"
    blocks = f"--block-size {VLLM_BLOCK_TOKENS} --num-gpu-blocks-override {cache_tokens // VLLM_BLOCK_TOKENS}"
    return f"{cpu} {blocks} --data-parallel-size {ranks}".split()


@contextmanager
def server(
    engine: str,
    model: Path,
    context_length: int,
    step_tokens: int,
    *flags: object,
    ranks: int = 1,
    env: Mapping[str, str] | None = None,
) -> Iterator[Running]:
    """The engine's own HTTP server, which may still be loading."""
    port = free_port()
    if engine == "sglang":
        words = ["sglang.launch_server", "--model-path", model]
        words += ["--context-length", context_length, "--chunked-prefill-size", step_tokens]
    else:  # `vllm serve` does not know the CPU build's package name
        words = ["vllm.entrypoints.openai.api_server", "--model", model]
        words += ["--max-model-len", context_length, "--max-num-batched-tokens", step_tokens]
    command = [
        python(engine),
        "-m",
        *words,
        "--dtype",
        "float32",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        *flags,
    ]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log, rendezvous(engine, ranks) as meeting:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=log,
            stderr=log,
            env=environment(engine) | meeting | dict(env or {}),
            start_new_session=True,
        )
        try:
            yield Running(process, Path(log.name), f"http://127.0.0.1:{port}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
