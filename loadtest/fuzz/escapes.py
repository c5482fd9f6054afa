"""Mending surrogates in slices equals mending the whole, moves no byte, and changes only lone halves."""

import json

from gateway.admission import decoding
from gateway.admission.decoding import mend_surrogates
from loadtest.fuzz.target import Target, chance_of, changed


def check(data: bytes) -> None:
    body = b'"%b"' % data
    with changed(decoding, MENDED_BYTES=len(body)):
        whole = mend_surrogates(body)
    with changed(decoding, MENDED_BYTES=chance_of(data).randint(1, 40)):
        sliced = mend_surrogates(body)
    assert len(whole) == len(sliced) == len(body)
    try:
        text = json.loads(body.decode())
    except ValueError:
        return
    assert sliced == whole
    assert json.loads(whole) == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def seeds() -> list[bytes]:
    return [rb"a\ud83e\udd14b", rb"\uD83E\\\udd14\\ud83e\ud83e\ud83e\uDD14\udd14"]


TARGET = Target(check, seeds, ("\\ud83e", "\\uDD14", "\\\\", "\\n", "\\u0041", "ud83e"))
