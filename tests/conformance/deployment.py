"""A gateway and a scheduler as real processes, for any engine."""

import os
import random
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import httpx
import openai
import psutil
import pytest
from openai.types import Completion

from loadtest.servers import Running, scheduler, serve, wait_until
from loadtest.v4_folder import CACHE

ENGINES = os.environ.get("CONFORMANCE_ENGINES", "sim builtin").split()
EMBEDDED = [engine for engine in ENGINES if engine in ("sglang", "vllm")]
WITH_A_MODEL = [engine for engine in ENGINES if engine != "sim"]

CONTEXT_LENGTH = 4096
CACHE_TOKENS = 4608  # one long request fits, and two do not
MAX_RUNNING = 4
TIMEOUT_S = 300


def interpreter(engine):
    """The `python` and `env` that run an engine. Its env.sh keeps it from probing outside addresses."""
    if engine not in EMBEDDED:
        return {"env": {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}}
    folder = CACHE / "engines" / engine
    script = 'set -e; . "$0"; env -0'
    listing = subprocess.check_output(["bash", "-c", script, folder / "env.sh"], text=True)
    env = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    return {"python": folder / "bin" / "python", "env": {"PYTHONDONTWRITEBYTECODE": ""} | env}


def _engine_flags(engine, ranks):
    match engine:
        case "sim":
            return f"--cache-tokens {CACHE_TOKENS} --sim-token-ms 5"
        case "builtin":
            return f"--cache-tokens {CACHE_TOKENS}"
        case "sglang":
            cpu = "--device cpu --attention-backend torch_native --sleep-on-idle"
            return f"-- {cpu} --max-total-tokens {CACHE_TOKENS} --dp-size {ranks}"
        case "vllm":
            cpu = "--enforce-eager --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 268435456"
            blocks = f"--block-size 128 --num-gpu-blocks-override {CACHE_TOKENS // 128}"
            return f"-- {cpu} {blocks} --data-parallel-size {ranks}"


@contextmanager
def deploy(engine, model, *gateway_flags, ranks=1):
    flags = ["--model", model, "--engine", engine, "--context-length", CONTEXT_LENGTH]
    flags += [
        "--max-running-requests",
        MAX_RUNNING,
        "--chunked-prefill-size",
        256,
        "--drain-timeout-s",
        TIMEOUT_S,
    ]
    flags += _engine_flags(engine, ranks).split()
    runs_in = interpreter(engine)
    with ExitStack() as stack:
        if engine == "sglang":
            # Without a file to meet in, its ranks listen on every interface.
            store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            runs_in["env"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store
            if ranks > 1:
                cores = sorted(os.sched_getaffinity(0))[:ranks]
                runs_in["env"]["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, cores))
        behind = stack.enter_context(scheduler(*flags, wait=False, **runs_in))
        # Both load at once; the gateway says that it is ready when the scheduler is.
        front = stack.enter_context(
            serve("--model", model, "--scheduler", behind.address, *gateway_flags, wait=False)
        )
        behind.wait_for_log("The scheduler is ready")
        http = stack.enter_context(httpx.Client(base_url=front.url, timeout=TIMEOUT_S))
        wait_until(lambda: http.get("/ready").is_success)
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_S)
        yield Deployment(engine, behind, front, http, stack.enter_context(client))


def prompt(length, seed):
    """Ordinary ids of either model."""
    return random.Random(seed).choices(range(1000, 40_000), k=length)


@dataclass
class Deployment:
    engine: str
    scheduler: Running
    gateway: Running
    http: httpx.Client
    openai: openai.OpenAI

    def only_with_a_model(self):
        if self.engine == "sim":
            pytest.skip("sim has no model")

    def only_embedded(self):
        if self.engine not in EMBEDDED:
            pytest.skip("this is about the processes and queues of SGLang and vLLM")

    def generate(self, ids, sampling=None, **fields):
        sampling = {"temperature": 0, "max_new_tokens": 8} | (sampling or {})
        response = self.http.post("/generate", json={"input_ids": ids, "sampling_params": sampling, **fields})
        assert response.is_success, response.text
        return response.json()

    def chat(self, text, **fields):
        messages = [{"role": "user", "content": text}]
        fields = {"temperature": 0, "max_tokens": 120} | fields
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def long_stream(self, ids, max_tokens=3000):
        """A reply that has begun, and goes on until it is closed."""
        body = {"prompt": ids, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        stream = self.openai.post(
            "/completions", body=body, cast_to=Completion, stream=True, stream_cls=openai.Stream[Completion]
        )
        next(stream)
        return stream

    def report(self):
        return self.http.get("/server_info").json()["schedulers"][0]

    def wait_for_load(self, running, queued=0):
        def matches():
            report = self.report()
            return (report["running_requests"], report["queued_requests"]) == (running, queued)

        wait_until(matches)

    def processes(self):
        """The scheduler's, and all that it has started."""
        root = psutil.Process(self.scheduler.process.pid)
        return [root, *root.children(recursive=True)]

    def rank_processes(self):
        """The processes that step the model, one for each rank."""
        titles = {"sglang": "sglang::scheduler", "vllm": "VLLM::EngineCore"}
        if self.engine not in titles:
            return self.processes()[:1]
        return [each for each in self.processes() if "".join(each.cmdline()).startswith(titles[self.engine])]


def wait_until_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, processes)), timeout_s=90)


def assert_a_death_is_noticed(deployment, victim, streams):
    processes = deployment.processes()
    victim.kill()
    for stream in streams:
        with pytest.raises(openai.APIError) as raised:
            list(stream)
        assert not isinstance(raised.value, openai.APIConnectionError)
    wait_until(lambda: deployment.http.get("/ready").status_code == 503)
    assert deployment.scheduler.process.wait(90) != 0
    wait_until_gone(processes)
