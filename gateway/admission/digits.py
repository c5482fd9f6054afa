"""A long JSON list of small integers to an array, in half the time of `np.fromstring` and its checks.

Each number's text is loaded as one 64-bit word. Three multiplications then join its digits in pairs, fours
and eights, for all the numbers at once.
"""

import numpy as np
from numpy.typing import NDArray

MAX_DIGITS = 8  # the bytes of a word
SLICE_BYTES = 128 * 1024  # so that the words stay in the processor's cache
# Each step: the parts of a word that hold a value, what the left one of two is worth, and a part's bits.
_STEPS = ((0x0F0F0F0F0F0F0F0F, 10, 8), (0x00FF00FF00FF00FF, 100, 16), (0x0000FFFF0000FFFF, 10_000, 32))


def read_integers(json: bytes) -> NDArray[np.uint32] | None:
    """`json` is one valid list. None unless it holds only integers from 0 to 99,999,999, on one line."""
    if b" " in json:
        json = json.translate(None, b" ")
    arrays, start, last = [], 1, len(json) - 1
    while start <= last:
        end = json.find(b",", start + SLICE_BYTES)
        end = last if end < 0 else end
        if (array := _read_slice(json[start:end])) is None:
            return None
        arrays.append(array)
        start = end + 1
    return np.concatenate(arrays, dtype=np.uint32, casting="unsafe")


def _read_slice(numbers: bytes) -> NDArray[np.uint64] | None:
    text = b",%b,%b" % (numbers, bytes(MAX_DIGITS))  # with room for the last word
    chars = np.frombuffer(text, np.uint8)
    commas = (chars == ord(",")).nonzero()[0]
    lengths = commas[1:] - commas[:-1] - 1
    digits = np.count_nonzero(chars - ord("0") < 10)  # smaller bytes wrap around
    if not digits or digits + len(lengths) - 1 != len(numbers) or lengths.max() > MAX_DIGITS:
        return None
    after_each_byte: NDArray[np.uint64] = np.ndarray(len(numbers) + 1, "<u8", text, offset=1, strides=1)
    words: NDArray[np.uint64] = after_each_byte.take(commas[:-1])
    words <<= ((MAX_DIGITS - lengths) * 8).view(np.uint64)  # drops what follows, and brings leading zeros
    for mask, worth, bits in _STEPS:
        words &= mask
        words *= worth << bits | 1
        words >>= bits
    return words
