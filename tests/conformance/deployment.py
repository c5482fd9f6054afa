"""A gateway and a scheduler as real processes, for any engine."""

import os
import random
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import httpx
import openai
import psutil
import pytest
from openai.types import Completion

from loadtest import real_engines
from loadtest.servers import Running, scheduler, serve, wait_until

CHOSEN = os.environ.get("CONFORMANCE_ENGINES", "sim builtin").split()
CHECKS_SOURCES = "sources" in CHOSEN
ENGINES = [name for name in CHOSEN if name != "sources"]
EMBEDDED = [engine for engine in ENGINES if engine in ("sglang", "vllm")]
ATTACHED = [engine for engine in ENGINES if engine.endswith("-attached")]
WITH_A_MODEL = [engine for engine in ENGINES if engine != "sim"]

CONTEXT_LENGTH = 4096
CACHE_TOKENS = 4608  # one long request fits, and two do not
MAX_RUNNING = 4
STEP_TOKENS = 256
TIMEOUT_S = 300


def interpreter(engine):
    """The `python` and `env` that run an engine's scheduler."""
    if engine not in EMBEDDED:
        return {"env": {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}}
    return {"python": real_engines.python(engine), "env": real_engines.environment(engine)}


# What start-up says to add to an attached server's launch, for the tests that need more than its defaults.
SERVER_FLAGS = {
    "sglang": {
        "scheduling": "--enable-priority-scheduling --enable-metrics",
        "reasoning": "--reasoning-parser deepseek-v4 --enable-strict-thinking --incremental-streaming-output",
    },
    "vllm": {
        "scheduling": "--scheduling-policy priority --enable-prompt-tokens-details",
        "reasoning": "--reasoning-parser deepseek_v4",
    },
}
SERVER_KEY = "the-servers-own-key"


@contextmanager
def deploy(name, model, *gateway_flags, ranks=1, needs=None):
    """`name` is one of ENGINES. An attached server has its default flags, and the SERVER_FLAGS it `needs`."""
    engine, server = name.removesuffix("-attached"), None
    flags = [
        "--model",
        model,
        "--engine",
        engine,
        "--max-running-requests",
        MAX_RUNNING,
        "--drain-timeout-s",
        TIMEOUT_S,
    ]
    sizes = ["--context-length", CONTEXT_LENGTH, "--chunked-prefill-size", STEP_TOKENS]
    runs_in = interpreter(name)
    with ExitStack() as stack:
        if name in ATTACHED:
            launch = [*real_engines.cpu_flags(engine, CACHE_TOKENS, ranks), "--api-key", SERVER_KEY]
            launch += SERVER_FLAGS[engine].get(needs, "").split()
            env = {"VLLM_SERVER_DEV_MODE": "1"} if needs == "scheduling" else {}
            server = stack.enter_context(
                real_engines.server(engine, model, CONTEXT_LENGTH, STEP_TOKENS, *launch, ranks=ranks, env=env)
            )
            flags += ["--engine-url", server.url, "--engine-api-key", SERVER_KEY]
        elif name in EMBEDDED:
            runs_in["env"] |= stack.enter_context(real_engines.rendezvous(engine, ranks))
            flags += [*sizes, "--", *real_engines.cpu_flags(engine, CACHE_TOKENS, ranks)]
        else:
            flags += [
                *sizes,
                "--cache-tokens",
                CACHE_TOKENS,
                *(["--sim-token-ms", 5] if engine == "sim" else []),
            ]
        behind = stack.enter_context(scheduler(*flags, wait=False, **runs_in))
        # Both load at once; the gateway says that it is ready when the scheduler is.
        front = stack.enter_context(
            serve("--model", model, "--scheduler", behind.address, *gateway_flags, wait=False)
        )
        if server:
            server.wait_for_log(real_engines.READY[engine])
        behind.wait_for_log("The scheduler is ready")
        http = stack.enter_context(httpx.Client(base_url=front.url, timeout=TIMEOUT_S))
        wait_until(lambda: http.get("/ready").is_success)
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_S)
        yield Deployment(engine, behind, front, http, stack.enter_context(client), server)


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
    server: Running | None  # SGLang's or vLLM's own, if the scheduler is attached to it

    def only_with_a_model(self):
        if self.engine == "sim":
            pytest.skip("sim has no model")

    def only_sglang_or_vllm(self):
        if self.engine not in ("sglang", "vllm"):
            pytest.skip("this is about the queues of SGLang and vLLM")

    def only_embedded(self):
        if self.server or self.engine not in EMBEDDED:
            pytest.skip("this is about an engine that the scheduler starts")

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
        return process_tree(self.scheduler)

    def rank_processes(self):
        """The processes that step the model, one for each rank."""
        titles = {"sglang": "sglang::scheduler", "vllm": "VLLM::EngineCore"}
        if self.engine not in titles:
            return self.processes()[:1]
        processes = process_tree(self.server or self.scheduler)
        return [each for each in processes if "".join(each.cmdline()).startswith(titles[self.engine])]


def process_tree(running):
    root = psutil.Process(running.process.pid)
    return [root, *root.children(recursive=True)]


def wait_until_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(alive, processes)), timeout_s=90)


def assert_a_death_is_noticed(deployment, victim, streams):
    processes = deployment.processes()
    victim.kill()
    if deployment.server and deployment.report()["ranks"] > 1:
        # SGLang's server does not notice that one of several ranks is dead, and so cannot tell.
        deployment.server.process.kill()
    for stream in streams:
        with pytest.raises(openai.APIError) as raised:
            list(stream)
        assert not isinstance(raised.value, openai.APIConnectionError)
    wait_until(lambda: deployment.http.get("/ready").status_code == 503)
    if deployment.server:
        deployment.scheduler.wait_for_log(r"(?s)is gone.*waiting for", 90)
        return
    assert deployment.scheduler.process.wait(90) != 0
    wait_until_gone(processes)
