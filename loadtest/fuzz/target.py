"""What a fuzz target is, and what the targets share."""

import json
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, AnyStr, NamedTuple

VECTORS = Path(__file__).parents[2] / "tests" / "vectors"
# Each is a module here with a `TARGET`. The number is its share of a run's time.
SHARES = {"replies": 4, "bodies": 6, "outlines": 2, "ids": 1, "escapes": 1, "stops": 1}
SHARES |= {"images": 2, "frames": 2, "events": 1}


class Target(NamedTuple):
    check: Callable[[bytes], None]  # raises if a promise is broken; the same input always does the same
    seeds: Callable[[], Iterable[bytes]]
    words: tuple[str, ...] = ()  # for the mutator to insert
    is_json: bool = False  # then most mutations keep it so


def load(name: str) -> Target:
    target: Target = import_module(f"loadtest.fuzz.{name}").TARGET
    return target


def vectors(*names: str) -> list[dict[str, Any]]:
    lines = [line for name in names for line in (VECTORS / f"{name}.jsonl").read_bytes().splitlines()]
    return [json.loads(line) for line in lines]


def chance_of(data: bytes) -> random.Random:
    return random.Random(zlib.crc32(data))


def in_chunks(whole: AnyStr, rng: random.Random) -> list[AnyStr]:
    count = min(rng.choice([1, 8, 64, 512]), len(whole))
    cuts: list[int] = sorted(rng.sample(range(len(whole)), count))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)]) if start < end]


@contextmanager
def changed(module: object, **constants: object) -> Iterator[None]:
    """With other thresholds, a small input takes the path of a large one."""
    usual = {name: getattr(module, name) for name in constants}
    vars(module).update(constants)
    try:
        yield
    finally:
        vars(module).update(usual)
