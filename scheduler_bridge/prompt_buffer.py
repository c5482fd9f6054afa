"""A conversation's prompts in one buffer, so that a turn copies and sends only its new ids."""

import itertools

import numpy as np

from scheduler_bridge.protocol import ID_DTYPE, Ids

MIN_SPARE_IDS = 8192
_numbers = itertools.count()


class PromptBuffer:
    """Every prompt in it is a prefix of one array. Ids are only appended, so no prompt ever changes."""

    def __init__(self, *parts: Ids) -> None:
        self.number = next(_numbers)
        self._length = length = sum(map(len, parts))
        self._buffer = np.empty(length + max(length // 8, MIN_SPARE_IDS), ID_DTYPE)
        np.concatenate(parts, out=self._buffer[:length])
        self.first = self._prompt(length)

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def extend(self, known: int, new: Ids) -> Ids | None:
        """Its first `known` ids, then `new`. None if that prompt branches off, or does not fit."""
        end = known + len(new)
        if known > self._length or end > len(self._buffer):
            return None
        held = min(end, self._length)
        if self._buffer[known:held].tobytes() != new[: held - known].tobytes():
            return None
        self._buffer[held:end] = new[held - known :]
        self._length = max(end, self._length)
        return self._prompt(end)

    def _prompt(self, length: int) -> Ids:
        ids = self._buffer[:length]
        ids.flags.writeable = False
        return ids
