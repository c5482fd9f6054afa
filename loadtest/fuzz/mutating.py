"""Mutations that libFuzzer lacks. Its own change bytes, and so nearly always break JSON."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

ODD_VALUES: list[Any] = [None, True, 0, -1, 0.5, 2**32, 2**64, 1e308, "", " ", "\0", "\ud83d", [], {}, [[]]]
PUMPED_BYTES = 64 * 1024


class JsonMutator:
    """Rearranges a document, and grafts in parts of the seeds."""

    def __init__(self, seeds: Iterable[bytes], words: Iterable[str] = ()) -> None:
        self._odd_values = [*ODD_VALUES, *words]
        self._by_key: defaultdict[str, list[Any]] = defaultdict(list)
        for seed in seeds:
            for container in _containers(json.loads(seed)):
                for key, value in container.items() if isinstance(container, dict) else ():
                    self._by_key[key].append(value)
        self._keys = list(self._by_key) or [""]

    def mutate(self, data: bytes, rng: random.Random) -> bytes | None:
        """None if there is no array or object to change."""
        try:
            document = json.loads(data)
            if not (containers := list(_containers(document))):
                return None
            self._change(rng.choice(containers), rng)
            return json.dumps(document, ensure_ascii=False).encode(errors="backslashreplace")
        except (ValueError, RecursionError):
            return None

    def _change(self, container: Any, rng: random.Random) -> None:
        is_list = isinstance(container, list)
        places = list(range(len(container)) if is_list else container)
        action = rng.choice(["add", "add", "drop", "spoil", "swap", "swap"]) if places else "add"
        if action == "add" and is_list:
            found = self._value_of(rng.choice(self._keys), rng)
            source = container if container and rng.random() < 0.5 else found
            item = rng.choice(source) if isinstance(source, list) and source else found
            container.insert(rng.randint(0, len(container)), item)
        elif action == "add":
            key = rng.choice(self._keys)
            container[key] = self._value_of(key, rng)
        elif action == "drop":
            del container[rng.choice(places)]
        elif action == "spoil":
            container[rng.choice(places)] = rng.choice(self._odd_values)
        elif is_list:
            rng.shuffle(container)
        else:
            key = rng.choice(list(container))
            container[key] = self._value_of(key, rng)

    def _value_of(self, key: str, rng: random.Random) -> Any:
        return rng.choice(self._by_key.get(key) or self._odd_values)


def pumped(data: bytes, rng: random.Random) -> bytes:
    """With a few of its bytes repeated many times, which shows work that grows faster than the input."""
    at = rng.randrange(len(data))
    piece = data[at : at + rng.choice([1, 1, 2, 4, 16, 64])]
    return data[:at] + piece * (PUMPED_BYTES // len(piece)) + data[at:]


def _containers(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _containers(child)
