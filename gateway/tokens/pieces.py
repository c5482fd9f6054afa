"""A prompt cut into pieces that are encoded apart, and the limit on text that has no breaks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gateway.errors import InvalidRequest
from gateway.tokens.cuts import Cuts, cut
from gateway.tokens.segments import Segments

PIECE_CHARS = 16_384
# BPE is worse than linear in the length of one word, and cannot be interrupted.
UNBROKEN_RUN_CHARS = 32_768
MAX_UNBROKEN_CHARS = 1_048_576
_UNBROKEN = re.compile(rf"[^\s\d]{{{UNBROKEN_RUN_CHARS}}}|\s{{{UNBROKEN_RUN_CHARS}}}")


@dataclass(frozen=True, slots=True)
class Pieces:
    """A prompt's text, cut into pieces that the tokenizer can encode separately."""

    texts: list[str]
    lengths: NDArray[np.int64]  # of each text, in characters
    raw: bool  # whether an added token spelled in the texts counts as that token
    controls: list[str]
    before_control: NDArray[np.int64]  # for each control, how many texts come before it

    def steps(self, step_chars: int) -> Iterator[list[str]]:
        """The texts in batches of about `step_chars`; a text longer than that comes alone."""
        ends = np.cumsum(self.lengths + 1)  # an empty text costs something too
        start = 0
        while start < len(self.texts):
            reach = step_chars + (ends[start - 1] if start else 0)
            stop = max(start + 1, int(np.searchsorted(ends, reach, side="right")))
            yield self.texts[start:stop]
            start = stop

    def has_unbroken_runs(self) -> bool:
        """Raises when they pass the limit."""
        long = np.flatnonzero(self.lengths >= UNBROKEN_RUN_CHARS).tolist()
        found = sum(unbroken_chars(self.texts[index]) for index in long)
        if found > MAX_UNBROKEN_CHARS:
            raise InvalidRequest(
                f"the prompt has more than {MAX_UNBROKEN_CHARS} characters in unbroken runs "
                f"({UNBROKEN_RUN_CHARS} or more in a row, of whitespace alone or with none)"
            )
        return found > 0


def unbroken_chars(piece: str) -> int:
    """Stops counting past the limit. Reads little of an ordinary text: each match fails at once."""
    found = 0
    for start in range(0, len(piece) - UNBROKEN_RUN_CHARS + 1, UNBROKEN_RUN_CHARS):
        if _UNBROKEN.match(piece, start) and (found := found + UNBROKEN_RUN_CHARS) > MAX_UNBROKEN_CHARS:
            break
    return found


def cut_prompt(prompt: Segments | str, cuts: Cuts, piece_chars: int) -> Pieces:
    if isinstance(prompt, str):
        texts = cut(prompt, cuts.in_raw, piece_chars)
        return Pieces(texts, _lengths(texts), True, [], np.zeros(0, np.int64))

    # Only the long runs are visited: an agent's prompt has tens of thousands of short ones.
    runs = prompt.runs
    counts = np.ones(len(runs), np.int64)
    lengths = _lengths(runs)
    texts, done = [], 0
    for index in np.flatnonzero(lengths > piece_chars).tolist():
        parts = cut(runs[index], cuts.in_run, piece_chars)
        texts += runs[done:index] + parts
        counts[index], done = len(parts), index + 1
    texts += runs[done:]
    if len(texts) > len(runs):
        lengths = _lengths(texts)
    return Pieces(texts, lengths, False, prompt.controls, np.cumsum(counts[:-1]))


def _lengths(texts: list[str]) -> NDArray[np.int64]:
    return np.fromiter(map(len, texts), np.int64, len(texts))
