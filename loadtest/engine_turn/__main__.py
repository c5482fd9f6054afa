"""python -m loadtest.engine_turn ENGINE [--way WAY]      after scripts/test-engines has installed it

One conversation of 100,000 tokens grows by a tool call and its result in each turn, and gets one token back.
It prints the CPU time of a turn in each process between the client and the model.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import httpx
import psutil

from loadtest import real_engines
from loadtest.engine_turn.model import CONTEXT_LENGTH, long_model
from loadtest.servers import START_TIMEOUT_S, Running, scheduler, serve, wait_until
from loadtest.speed import bodies
from loadtest.speed.rows import Sample

TOKENS, TURNS, WARM_UP_TURNS = 100_000, 20, 2
STEP_TOKENS = 8192
WAYS = ("embedded", "attached")
SGLANG_MODELS = {"SGLANG_EXTERNAL_MODEL_PACKAGE": "loadtest.engine_turn.sglang_models"}
RANK_TITLES = ("sglang::scheduler", "VLLM::")


@contextmanager
def deploy(engine: str, way: str) -> Iterator[tuple[Running, Running, Running]]:
    """The gateway, the scheduler, and the process that the engine's own descend from."""
    model = long_model()
    launch = real_engines.cpu_flags(engine, 2 * CONTEXT_LENGTH)
    flags = ["--model", model, "--engine", engine, "--max-running-requests", 4]
    with ExitStack() as stack:
        if way == "attached":
            root = stack.enter_context(
                real_engines.server(engine, model, CONTEXT_LENGTH, STEP_TOKENS, *launch, env=SGLANG_MODELS)
            )
            behind = stack.enter_context(scheduler(*flags, "--engine-url", root.url, wait=False))
        else:
            env = real_engines.environment(engine) | stack.enter_context(real_engines.rendezvous(engine))
            flags += [
                "--context-length",
                CONTEXT_LENGTH,
                "--chunked-prefill-size",
                STEP_TOKENS,
                "--",
                *launch,
            ]
            root = behind = stack.enter_context(
                scheduler(*flags, wait=False, env=env | SGLANG_MODELS, python=real_engines.python(engine))
            )
        front = stack.enter_context(
            serve("--model", model, "--dialect", "v4", "--scheduler", behind.address, wait=False)
        )
        if root is not behind:
            root.wait_for_log(real_engines.READY[engine])
        behind.wait_for_log("The scheduler is ready")
        wait_until(lambda: httpx.get(f"{front.url}/ready").is_success)
        yield front, behind, root


def cpu_ms(pids: list[int]) -> float:
    """To the nanosecond: Linux's clock for another process."""
    return 1000 * sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def measure(engine: str, way: str) -> None:
    with deploy(engine, way) as (front, behind, root), httpx.Client(timeout=START_TIMEOUT_S) as http:
        tree = [parent := psutil.Process(root.process.pid), *parent.children(recursive=True)]
        ranks = [each.pid for each in tree if "".join(each.cmdline()).startswith(RANK_TITLES)]
        others = [each.pid for each in tree if each.pid not in (*ranks, behind.process.pid)]
        groups = {
            "gateway": [front.process.pid],
            "scheduler": [behind.process.pid],
            "the engine's front end": others,
            "scheduler and front end": [behind.process.pid, *others],
            "the model's processes": ranks,
        }
        samples = {name: Sample() for name in groups}
        for turn, body in enumerate(bodies.growing(TOKENS, WARM_UP_TURNS + TURNS, seed=0)):
            before = {name: cpu_ms(pids) for name, pids in groups.items()}
            reply = (
                http.post(f"{front.url}/v1/chat/completions", json=body | {"stream": False})
                .raise_for_status()
                .json()
            )
            if turn >= WARM_UP_TURNS:
                for name, pids in groups.items():
                    samples[name].values.append(cpu_ms(pids) - before[name])
        print(f"{engine}, {way}: {TURNS} turns, the last of {reply['usage']['prompt_tokens']:,} tokens")
        for name, sample in samples.items():
            print(f"  {name}: {sample}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("engine", choices=["sglang", "vllm"])
    parser.add_argument("--way", choices=WAYS)
    arguments = parser.parse_args()
    for each in [arguments.way] if arguments.way else WAYS:
        measure(arguments.engine, each)
