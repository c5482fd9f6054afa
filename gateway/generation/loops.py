"""Telling when reasoning only repeats itself."""

from array import array
from collections.abc import Sequence

CHECK_EVERY_TOKENS = 1024
WINDOW_TOKENS = 2048  # this many must hold almost nothing new
LOOKBACK_TOKENS = 16_384  # before the window; so a loop of up to about 5,000 tokens is found
PHRASE_TOKENS = 32
EARLIER_COPIES = 3  # a model may well copy a draft once or twice while it works on it
MAX_NEW_PHRASES = 3  # of the window's 64


def is_looping(ids: Sequence[int], end: int) -> bool:
    """Whether nearly every phrase of the window before `end` has been written several times already.

    Sound reasoning costs a few searches, since the answer is known at the first new phrases.
    """
    if end < WINDOW_TOKENS:
        return False
    recent = array("I", ids[max(0, end - WINDOW_TOKENS - LOOKBACK_TOKENS) : end])
    data, width = recent.tobytes(), recent.itemsize
    phrase_bytes, new_phrases = PHRASE_TOKENS * width, 0
    for start in range(len(data) - WINDOW_TOKENS * width, len(data), phrase_bytes):
        if data.count(data[start : start + phrase_bytes], 0, start) < EARLIER_COPIES:
            new_phrases += 1
            if new_phrases > MAX_NEW_PHRASES:
                return False
    return True
