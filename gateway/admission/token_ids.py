"""Ids that a client sent. One id outside the vocabulary can kill an engine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gateway.errors import InvalidRequest, excerpt
from scheduler_bridge.protocol import ID_DTYPE, Ids

SLICE_IDS = 65_536  # converted at a time, so that the loop gets the GIL in between


def check_token_ids(ids: Sequence[int] | NDArray[np.integer], vocab_size: int, field: str) -> Ids:
    """The valid case is one vectorised pass; only a refusal looks for the culprit."""
    try:
        array = ids if isinstance(ids, np.ndarray) else _to_array(ids)
        # Seen as unsigned, a negative id is a huge one.
        unsigned = array if array.dtype.kind == "u" else array.view(f"u{array.itemsize}")
        if not array.size or unsigned.max() < vocab_size:
            return array.astype(ID_DTYPE, copy=False)
    except OverflowError:
        pass
    at, culprit = next((at, int(each)) for at, each in enumerate(ids) if not 0 <= each < vocab_size)
    raise InvalidRequest(f"{field}[{at}] is {excerpt(culprit)}; ids run from 0 to {vocab_size - 1}")


def _to_array(ids: Sequence[int]) -> NDArray[np.int64]:
    array = np.empty(len(ids), np.int64)
    for start in range(0, len(ids), SLICE_IDS):
        array[start : start + SLICE_IDS] = ids[start : start + SLICE_IDS]
    return array
