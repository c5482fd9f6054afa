"""The prompts that a scheduler keeps, so that gateways need not send their beginnings again."""

from collections import OrderedDict

from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import Ids, Submit

MAX_BYTES = 256 * 2**20


class KeptPrompts:
    """A copy of each gateway's recent prompt buffers, within `MAX_BYTES`."""

    def __init__(self) -> None:
        # Least recently used first.
        self._kept: OrderedDict[tuple[bytes, int, bool], PromptBuffer] = OrderedDict()
        self._bytes = 0

    def whole_prompt(self, peer: bytes, request: Submit, sent: Ids) -> Ids | None:
        """None if the ids that were left out are not here."""
        if request.buffer_number is None:
            return None if request.omitted else sent
        # The ids of a prompt with images are checked later, so one without may not build on them.
        key = peer, request.buffer_number, bool(request.images)
        if request.omitted:
            if key not in self._kept:
                return None
            self._kept.move_to_end(key)
            return self._kept[key].extend(request.omitted, sent)
        if replaced := self._kept.pop(key, None):
            self._bytes -= replaced.nbytes
        self._kept[key] = buffer = PromptBuffer(sent)
        self._bytes += buffer.nbytes
        while self._bytes > MAX_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return buffer.first
