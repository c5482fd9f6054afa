"""One target under atheris, in a process of its own: `python -m loadtest.fuzz.running NAME FOLDER S SEED`."""

import os
import random
import resource
import sys
import time
import traceback
from pathlib import Path

import atheris

from loadtest.fuzz.mutating import JsonMutator, pumped
from loadtest.fuzz.target import chance_of, load

MAX_INPUT_BYTES = 8192
MAX_INPUT_CPU_S, MAX_PUMPED_CPU_S = 1.0, 4.0  # tracing coverage makes Python several times slower
MAX_MEMORY_BYTES = 3 * 2**30
HUNG_S = 60  # by the wall clock, for an input that never returns
PUMPED_SHARE = 0.005


class Run:
    """Goes on after a failure, and keeps the shortest input for each place that failed."""

    def __init__(self, name: str, folder: Path, budget_s: float) -> None:
        with atheris.instrument_imports(include=["gateway", "scheduler_bridge"]):
            self._target = load(name)
        self._name, self._folder = name, folder
        self.seeds = list(self._target.seeds())
        self._json = JsonMutator(self.seeds, self._target.words) if self._target.is_json else None
        self._target.check(self.seeds[0])  # which loads whatever it needs
        self._ends_at = time.process_time() + budget_s
        self._inputs, self._slowest_s = 0, 0.0
        self._shortest: dict[str, int] = {}

    def mutate(self, data: bytes, max_bytes: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if self._json and rng.random() < 0.7 and (mutated := self._json.mutate(data, rng)):
            return mutated[:max_bytes]
        if self._target.words and rng.random() < 0.3:
            at = rng.randint(0, len(data))
            return (data[:at] + rng.choice(self._target.words).encode() + data[at:])[:max_bytes]
        return bytes(atheris.Mutate(data, max_bytes))

    def take(self, data: bytes) -> None:
        self._check(data)
        if data and (rng := chance_of(data)).random() < PUMPED_SHARE:
            self._check(pumped(data, rng))
        if time.process_time() > self._ends_at:
            cells = self._name, f"{self._inputs:,}", round(1000 * self._slowest_s), len(self._shortest)
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            os._exit(bool(self._shortest))  # libFuzzer's own limit is by the wall clock

    def _check(self, data: bytes) -> None:
        self._inputs += 1
        began = time.process_time()
        try:
            self._target.check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            self._keep(place, data, traceback.format_exc())
        spent_s = time.process_time() - began
        self._slowest_s = max(self._slowest_s, spent_s)
        if spent_s > (MAX_PUMPED_CPU_S if len(data) > MAX_INPUT_BYTES else MAX_INPUT_CPU_S):
            self._keep("slow", data, f"{spent_s:.1f} s of CPU")

    def _keep(self, place: str, data: bytes, report: str) -> None:
        if len(data) < self._shortest.get(place, sys.maxsize):
            self._shortest[place] = len(data)
            (self._folder / f"{self._name}-{place}.input").write_bytes(data)
            (self._folder / f"{self._name}-{place}.txt").write_text(report, errors="backslashreplace")


def main(name: str, folder: Path, budget_s: float, seed: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    run, corpus = Run(name, folder, budget_s), folder / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(run.seeds):
        (corpus / f"seed-{number}").write_bytes(data)
    flags = {"max_len": MAX_INPUT_BYTES, "len_control": 0, "timeout": HUNG_S, "seed": seed}
    flags |= {"rss_limit_mb": MAX_MEMORY_BYTES >> 20}
    arguments = [f"-{flag}={value}" for flag, value in flags.items()]
    arguments += [f"-artifact_prefix={folder}/{name}-", str(corpus)]
    atheris.Setup([name, *arguments], run.take, custom_mutator=run.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
