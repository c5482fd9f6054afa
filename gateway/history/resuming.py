"""Resuming a conversation where its last request ended.

An agent sends its whole conversation on every turn, so a body mostly repeats the one before it. The gateway
caches each request's bytes and token ids, and on the next turn decodes, renders and tokenizes only the end.

A cached request has a *resume point* before each assistant's turn. The point holds the index of the message
there, how many ids come before it, and the template's state. A turn goes through four steps:

1. `find` looks up the cached request that the body begins like, compares their bytes, and picks the last
   resume point up to which they agree.
2. `parse_rest` cuts out the messages before that point. What is left is a small, valid request, read by the
   same parser as any other. Its system text, tools and template options must equal the cached ones.
3. `preprocess/render.py` renders the rest from the point's state, and `preprocess/tokenize.py` puts the new
   ids after the cached ones.
4. `remember` caches this request for the next turn, and drops the earlier one if this one extends it.

Resuming must never change a result. After any mismatch or error in steps 2 and 3 the whole body is read
instead, so even an error is worded the same. A first turn has no resume point, but may still reuse the ids
of its system text and tools: see `heads.py`.
"""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from gateway.admission.values import CONVERSATION_LIMIT, Values, count_values
from gateway.conversation.turns import Assistant, Defaults, ToolCall, Turn, User
from gateway.history.cache import CachedRequest, HistoryCache, ResumePoint, hash_messages, hashes_within
from gateway.history.divergence import changed_reply_tokens, find_divergence
from gateway.history.lookup import HistoryLookup, RawBody, Resumption
from gateway.history.reading import Parsed, R, RenderNotes, split
from gateway.history.spans import SEPARATOR, common_length, item_ends, offset_in
from gateway.observe.record import Divergence
from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import Ids

FINGERPRINT_CALLS = 4  # they are encoded on the loop


class PromptTokens(NamedTuple):
    """A prompt's ids, with what is needed to cache them."""

    ids: Ids  # of the whole prompt
    control_offsets: list[int]  # of what was rendered, counted from the end of the known ids
    buffer: PromptBuffer | None = None


class Remembered(NamedTuple):
    """A request as it was cached, and why it will miss a part of the engine's cache."""

    cached: CachedRequest | None = None
    divergence: Divergence | None = None
    changed_reply_tokens: int = 0


def find(history: HistoryCache, raw: RawBody) -> Resumption | None:
    """The last resume point that the body repeats and has further messages after."""
    body, start, scope = raw
    messages = memoryview(body)[start:]
    # Guess first: `closest` hashes all the messages, which costs as much as comparing them.
    cached, length = history.guess(scope, messages)
    if cached is None or (same := common_length(cached.items, body, start)) < length:
        if (cached := history.closest(scope, messages)) is None:
            return None
        same = common_length(cached.items, body, start)
    repeated = bisect_right(cached.resume_points, bisect_right(cached.ends, same), key=attrgetter("item"))
    # If the messages end exactly at the last repeated point, the one before it is used.
    for index in reversed(range(max(0, repeated - 2), repeated)):
        if separator := SEPARATOR.match(body, start + cached.ends[cached.resume_points[index].item - 1]):
            return Resumption(cached, index, separator.end() - start)
    return None


def parse_rest(kind: type[R], lookup: HistoryLookup, defaults: Defaults) -> Parsed[R] | None:
    """Parse what follows the resume point. None if the whole body must be read."""
    assert lookup.raw and lookup.resumption and lookup.heads
    (body, start, scope), (cached, _, skipped_bytes) = lookup.raw, lookup.resumption
    rest = body[:start] + body[start + skipped_bytes :]
    size = len(rest)
    # There are never more JSON values than bytes, so most bodies need no count.
    may_pass_limit = not cached.values.plus(Values(size, size, size)).within(CONVERSATION_LIMIT)
    if may_pass_limit and not count_values(rest, CONVERSATION_LIMIT).plus(cached.values).within(
        CONVERSATION_LIMIT
    ):
        return None
    request, rest = split(kind, rest)
    items = request.items()
    # `start` was a guess: it may lie in another array, or the body may repeat the messages' key.
    if not items or offset_in(rest, items[0]) != start:
        return None
    values = None
    if may_pass_limit:
        added = memoryview(rest)[start : offset_in(rest, items[-1]) + len(items[-1])]
        values = cached.values.plus(count_values(added, CONVERSATION_LIMIT))
    skipped = lookup.resumption.point.item
    request.skip(skipped, tuple([item for item in cached.setup_items if item.position < skipped]))
    setup, setup_json = lookup.heads.read_setup(scope, request, defaults)
    if setup_json != cached.setup_json:
        return None
    return Parsed(request, body, rest, setup, setup_json, values, lookup)


def remember(
    history: HistoryCache,
    raw: RawBody,
    notes: RenderNotes[R],
    tokens: PromptTokens,
    resumption: Resumption | None,
) -> Remembered:
    """Keep a request for the next turn. Says how it differs from the last one, unless it extends that."""
    items = notes.parsed.request.items()
    if not resumption and not (items and offset_in(notes.parsed.source, items[0]) == raw.start):
        return Remembered()
    cached = _cached_request(raw, notes, tokens, resumption)
    if not cached.resume_points:
        return Remembered()
    previous, known_equal_ids = None, 0
    if resumption:
        previous, known_equal_ids = resumption.cached, resumption.point.id_offset
    elif len(cached.resume_points) > 1:  # a first turn has no earlier request to compare with
        previous = history.by_fingerprint(raw.scope, cached.fingerprints)
    history.add(cached, len(raw.body))
    if previous is None:
        return Remembered(cached)
    if divergence := find_divergence(previous, cached, known_equal_ids):
        return Remembered(cached, divergence)  # `previous` stays, because the other branch may go on
    reply = history.replies.get(previous)
    history.remove(previous)
    return Remembered(cached, None, 0 if reply is None else changed_reply_tokens(previous, reply, cached))


def _cached_request(
    raw: RawBody, notes: RenderNotes[R], tokens: PromptTokens, resumption: Resumption | None
) -> CachedRequest:
    skipped_bytes = resumption.skipped_bytes if resumption else 0
    ends = item_ends(notes.parsed.source, raw.start, notes.parsed.request.items(), base=skipped_bytes)
    items = memoryview(raw.body)[raw.start : raw.start + ends[-1]]
    values = notes.parsed.values or count_values(items[skipped_bytes:], CONVERSATION_LIMIT)
    if resumption:
        parent = resumption.cached
        resume_points = parent.resume_points[: resumption.point_index + 1]
        known_items = resume_points[-1].item
        hashes = parent.hashes[: hashes_within(parent.ends[known_items - 1])]
        ends, setup_json = parent.ends[:known_items] + ends, parent.setup_json
        fingerprints = (
            parent.fingerprints
            if resumption.point_index
            else (parent.fingerprints[0], *_fingerprints(raw.scope, notes.opening)[1:])
        )
        values = notes.parsed.values or parent.values.plus(values)
    else:
        resume_points, known_items, hashes = [], 0, []
        setup_json, fingerprints = notes.parsed.setup_json, _fingerprints(raw.scope, notes.opening)
    known_ids = 0 if notes.known_ids is None else len(notes.known_ids)
    resume_points += [
        ResumePoint(known_items + item, known_ids + tokens.control_offsets[control], state)
        for item, control, state in notes.checkpoints()
    ]
    hashes += list(hash_messages(raw.scope, items, hashes))
    return CachedRequest(
        raw.scope,
        items,
        hashes,
        ends,
        resume_points,
        tokens.ids,
        tokens.buffer,
        setup_json,
        values,
        fingerprints,
        notes.parsed.request.setup_items(),
        notes.fates,
    )


def _fingerprints(scope: str, turns: list[Turn]) -> tuple[int, ...]:
    """Digests of the user's first words and of the first reply's calls. An edit rarely changes both."""
    words: list[object] = []
    calls: tuple[ToolCall, ...] = ()
    for turn in turns:
        if isinstance(turn, Assistant):
            calls = turn.calls[:FINGERPRINT_CALLS]
            break
        if isinstance(turn, User):
            words += len(turn.text), turn.text[:2048], turn.text[-2048:]
    parts = [words, calls] if calls else [words]
    return tuple(xxh3_64_intdigest(msgspec.json.encode((scope, part))) for part in parts)
