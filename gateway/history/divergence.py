"""Saying why a prompt will miss the scheduler's cache, without quoting any of it."""

from bisect import bisect_right
from itertools import zip_longest

import msgspec

from gateway.admission.decoding import mend_surrogates
from gateway.history.cache import CachedRequest
from gateway.history.spans import common_length
from gateway.observe.record import Divergence
from scheduler_bridge.protocol import Ids


class _Setup(msgspec.Struct):
    system: str
    tools: list[msgspec.Raw]


class _Role(msgspec.Struct):
    role: object = None


def find_divergence(old: CachedRequest, new: CachedRequest, known_equal_ids: int = 0) -> Divergence | None:
    """None if `new` extends `old`. The generation header may differ: that costs only a token or two."""
    old_rest, new_rest = (cached.ids[known_equal_ids:].data.cast("B") for cached in (old, new))
    equal_ids = known_equal_ids + common_length(old_rest, bytes(new_rest)) // old.ids.itemsize
    if equal_ids >= old.resume_points[-1].id_offset:
        return None
    lost = len(old.ids) - equal_ids

    if old.setup_json != new.setup_json:
        before, after = (msgspec.json.decode(cached.setup_json, type=_Setup) for cached in (old, new))
        if before.system != after.system:
            return Divergence("system", None, lost)
        for index, (was, now) in enumerate(zip_longest(before.tools, after.tools)):
            if was != now:
                return Divergence("tools", index, lost)
        return Divergence("settings", None, lost)

    # The ids tell which turn changed, and the bytes which of its messages. If the bytes first differ outside
    # that turn, in a field that is never rendered, the turn's first message is reported.
    turn = bisect_right(old.resume_points, equal_ids, key=lambda point: point.id_offset)
    first, last = old.resume_points[turn - 1].item if turn else 0, old.resume_points[turn].item - 1
    changed = bisect_right(old.ends, common_length(old.items, bytes(new.items)))
    index = changed if first <= changed <= last else first
    if not turn and _role(old, index) in ("system", "developer"):
        return Divergence("system", index, lost)
    return Divergence("message", index, lost)


def changed_reply_tokens(old: CachedRequest, reply: Ids, new: CachedRequest) -> int:
    """How much of the reply to `old` the engine must read again, because `new` spells it with other ids.

    That happens when `[1,2]` comes back as `[1, 2]`, or when the reasoning is left out. `new` extends `old`.
    """
    if len(new.resume_points) <= len(old.resume_points):  # the same turn again, without the reply
        return 0
    header = old.resume_points[-1].id_offset
    if old.ids[header:].tobytes() != new.ids[header : len(old.ids)].tobytes():
        return len(reply)
    replayed = new.ids[len(old.ids) : len(old.ids) + len(reply)]
    return len(reply) - common_length(reply.data.cast("B"), replayed.tobytes()) // reply.itemsize


def _role(cached: CachedRequest, index: int) -> object:
    item = bytes(cached.items[cached.ends[index - 1] if index else 0 : cached.ends[index]])
    return msgspec.json.decode(mend_surrogates(item.lstrip(b", \t\r\n")), type=_Role).role
