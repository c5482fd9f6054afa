"""Saying why a prompt will miss the scheduler's cache, without quoting any of it."""

from bisect import bisect_right
from itertools import zip_longest

import msgspec

from gateway.admission.decoding import mend_surrogates
from gateway.history.cache import CachedRequest
from gateway.history.spans import common_length
from gateway.observe.record import Divergence


class _Setup(msgspec.Struct):
    system: str
    tools: list[msgspec.Raw]


class _Role(msgspec.Struct):
    role: object = None


def find_divergence(old: CachedRequest, new: CachedRequest, known_equal_ids: int = 0) -> Divergence | None:
    """None if `new` extends `old`. The generation header may differ: that costs only a token or two."""
    old_rest, new_rest = (entry.ids[known_equal_ids:].data.cast("B") for entry in (old, new))
    equal_ids = known_equal_ids + common_length(old_rest, bytes(new_rest)) // old.ids.itemsize
    if equal_ids >= old.marks[-1].id_offset:
        return None
    lost = len(old.ids) - equal_ids

    if old.setup_json != new.setup_json:
        before, after = (msgspec.json.decode(entry.setup_json, type=_Setup) for entry in (old, new))
        if before.system != after.system:
            return Divergence("system", None, lost)
        for index, (was, now) in enumerate(zip_longest(before.tools, after.tools)):
            if was != now:
                return Divergence("tools", index, lost)
        return Divergence("settings", None, lost)

    # The ids give the turn. The bytes give the message, unless they differ first in what reaches no prompt.
    turn = bisect_right(old.marks, equal_ids, key=lambda mark: mark.id_offset)
    first, last = old.marks[turn - 1].item if turn else 0, old.marks[turn].item - 1
    changed = bisect_right(old.ends, common_length(old.items, bytes(new.items)))
    index = changed if first <= changed <= last else first
    if not turn and _role(old, index) in ("system", "developer"):
        return Divergence("system", index, lost)
    return Divergence("message", index, lost)


def _role(entry: CachedRequest, index: int) -> object:
    item = bytes(entry.items[entry.ends[index - 1] if index else 0 : entry.ends[index]])
    return msgspec.json.decode(mend_surrogates(item.lstrip(b", \t\r\n")), type=_Role).role
