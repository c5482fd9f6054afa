"""Encoding a long prompt on several threads, while it is still being written.

The prompt comes from an iterator of parts. The threads take turns to advance it, and each encodes the
batch that it took. Writing a part holds the GIL and encoding frees it, so the two overlap, and a part's
text stays in one core's cache.

`fastokens` pays about a microsecond for each text, and an agent's prompt has thousands of short runs.
So runs are joined by `JOINT`, a private added token, whose ids are then overwritten with the controls.

Only ordinary prompts are encoded here. For any other the result is None, and the caller goes step by
step (`assembly.py`). Which prompts are ordinary does not depend on where they were divided into parts.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gateway.tokens.assembly import LIKELY_CHARS_PER_TOKEN, Encoded
from gateway.tokens.backends import JOINT, Fast
from gateway.tokens.cuts import Cuts, cut_lazily
from gateway.tokens.pieces import PIECE_CHARS, unbroken_chars
from gateway.tokens.segments import Segments
from scheduler_bridge.protocol import ID_DTYPE, Ids

BATCH_CHARS = 131_072
MAX_PIECE_CHARS = 1_048_576  # bounded, because a call of the tokenizer cannot be interrupted
JOINED_RUNS = 64  # few, because one character beyond ASCII makes Python widen a whole string


def max_counted_tokens(limit: int) -> int:
    """A prompt that is only somewhat too long is encoded to its end, so its refusal has the exact count."""
    return limit + limit // 4 + 65_536


def max_counted_chars(limit: int) -> int:
    return max_counted_tokens(limit) * LIKELY_CHARS_PER_TOKEN


class _Batch(NamedTuple):
    texts: list[str]
    controls: list[str]  # one for each `JOINT` in the texts
    raw: bool = False


class ParallelEncoding:
    """One prompt's encoding. `run` is called on a thread of the pool, and `stop` from anywhere."""

    def __init__(
        self,
        parts: Iterable[Segments | str],
        backend: Fast,
        cuts: Cuts,
        control_bytes: Mapping[str, bytes],
        limit: int,
    ) -> None:
        self.longest_piece = 0
        self._backend, self._cuts, self._control_bytes = backend, cuts, control_bytes
        self._tokens_left, self._chars_left = max_counted_tokens(limit), max_counted_chars(limit)
        self._parts = parts
        self._stopped = False
        self._batch_lock = threading.Lock()
        self._packed_controls: list[bytes] = []
        # Each batch's ids and where its controls stand in them, by its number.
        self._done: dict[int, tuple[Ids, NDArray[np.intp]]] = {}

    def stop(self) -> None:
        self._stopped = True

    def run(self, pool: Executor, helpers: int) -> Encoded | None:
        """Raises what the iterator of parts raises."""
        batches = enumerate(batch for part in self._parts for batch in self._batches(part))
        others = [pool.submit(self._work, batches) for _ in range(helpers)]
        self._work(batches)
        for other in others:
            if not other.cancel():  # one that is still queued may be waiting for this very thread
                other.result()
        if self._stopped:
            return None
        arrays, offsets, tokens = [], [], 0
        for _, (ids, positions) in sorted(self._done.items()):
            arrays.append(ids)
            offsets.append(positions + tokens)
            tokens += len(ids)
        ids, positions = np.concatenate(arrays), np.concatenate(offsets)
        ids[positions] = np.frombuffer(b"".join(self._packed_controls), ID_DTYPE)
        ids.flags.writeable = False
        return Encoded(ids, positions.tolist())

    def _work(self, batches: Iterator[tuple[int, _Batch]]) -> None:
        tokens = 0
        try:
            while True:
                with self._batch_lock:
                    self._tokens_left -= tokens
                    if self._tokens_left < 0:
                        self.stop()
                    if self._stopped or (taken := next(batches, None)) is None or self._stopped:
                        return None
                    number, batch = taken
                    self._packed_controls += map(self._control_bytes.__getitem__, batch.controls)
                if (flat := self._backend.encode_joined(batch.texts, batch.raw)) is None:
                    return self.stop()
                ids = np.frombuffer(flat, ID_DTYPE)
                positions = (ids == self._backend.joint_id).nonzero()[0]
                if len(positions) != len(batch.controls):  # the text itself spelled a joint
                    return self.stop()
                self._done[number], tokens = (ids, positions), len(ids)
        except BaseException:
            self.stop()
            raise

    def _batches(self, part: Segments | str) -> Iterator[_Batch]:
        raw = isinstance(part, str)
        runs, controls = ([part], []) if isinstance(part, str) else (part.runs, part.controls)
        lengths = list(map(len, runs))
        chars = sum(lengths)
        self._chars_left -= chars
        if self._chars_left < 0:
            self.stop()
        elif chars < 2 * BATCH_CHARS and max(lengths) < 2 * PIECE_CHARS:  # the usual part needs no cut
            *groups, last = (runs[at : at + JOINED_RUNS] for at in range(0, len(runs), JOINED_RUNS))
            yield _Batch([*(JOINT.join([*group, ""]) for group in groups), JOINT.join(last)], controls, raw)
        else:
            yield from self._cut_batches(runs, controls, raw, min(BATCH_CHARS, max(chars // 4, PIECE_CHARS)))

    def _cut_batches(self, runs: list[str], controls: list[str], raw: bool, size: int) -> Iterator[_Batch]:
        edge = self._cuts.in_raw if raw else self._cuts.in_run
        texts: list[str] = []
        chars = first_control = 0
        for index, run in enumerate(runs):
            if len(run) < 2 * PIECE_CHARS:
                texts.append(run)
                chars += len(run)
            else:
                for piece in cut_lazily(run, edge, PIECE_CHARS):
                    self.longest_piece = max(self.longest_piece, len(piece))
                    if len(piece) > MAX_PIECE_CHARS or unbroken_chars(piece):
                        return self.stop()
                    if chars >= size:
                        yield _Batch(texts, controls[first_control:index], raw)
                        texts, chars, first_control = [], 0, index
                    texts.append(piece)
                    chars += len(piece)
            if index < len(controls):
                texts[-1] += JOINT
                if chars >= size:
                    yield _Batch(texts, controls[first_control : index + 1], raw)
                    texts, chars, first_control = [], 0, index + 1
        yield _Batch(texts, controls[first_control:], raw)
