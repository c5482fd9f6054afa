"""Frames that do not decode. Most are ignored, but no request may wait for ever because of one."""

import logging
import time
from typing import Any

import msgspec

logger = logging.getLogger("forebay.bridge")
DECODE_ERRORS = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)
WARNING_INTERVAL_S = 10.0


class Envelope(msgspec.Struct):
    """The keys of a message, or of one of its outputs, that say which request it is about."""

    type: Any = None
    id: str = ""
    outputs: list[msgspec.Raw] = []


_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


def envelope(frame: memoryview | msgspec.Raw) -> Envelope:
    try:
        return _decode_envelope(frame)
    except DECODE_ERRORS:
        return Envelope()


class Complaints:
    """Says that a frame was unreadable, but not so often that a peer could fill the log."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def add(self, error: Exception) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + WARNING_INTERVAL_S
            logger.warning("got a bridge message that this release cannot read: %.200r", str(error))
