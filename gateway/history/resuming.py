"""Resuming a conversation where its last request ended.

An agent's next body repeats its last one, up to the newest messages. `find` compares the body with a
remembered entry, and picks the last mark that it repeats. `parse_rest` cuts the messages before that mark
out. What is left is a small, valid request, which goes through the same parser and renderer as any other.
If anything is amiss with it, errors included, the whole body is read instead, so a resumed request cannot
differ from a cold one. `remember` then makes the entry that the turn after this one will find.
"""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from gateway.admission.values import CONVERSATION_LIMIT, Values, count_values
from gateway.conversation.turns import Assistant, Defaults, ToolCall, Turn, User
from gateway.history.cache import CachedRequest, HistoryCache, ResumePoint, hash_messages, hashes_within
from gateway.history.divergence import find_divergence
from gateway.history.known import Known, Resumption, Sent
from gateway.history.reading import Parsed, R, Reading, split
from gateway.history.spans import SEPARATOR, common_length, item_ends, offset_in
from gateway.observe.record import Divergence
from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import Ids


class Tokens(NamedTuple):
    ids: Ids  # of the whole prompt
    control_offsets: list[int]  # of what was rendered, counted from the end of the known ids
    buffer: PromptBuffer | None = None


def find(memory: HistoryCache, sent: Sent) -> Resumption | None:
    """The last mark of the closest entry that the body repeats, and goes on from."""
    body, start, scope = sent
    messages = memoryview(body)[start:]
    # A right guess spares the hashing of all messages, which costs as much as comparing them.
    entry, length = memory.guess(scope, messages)
    if entry is None or (same := common_length(entry.items, body, start)) < length:
        if (entry := memory.closest(scope, messages)) is None:
            return None
        same = common_length(entry.items, body, start)
    repeated = bisect_right(entry.marks, bisect_right(entry.ends, same), key=attrgetter("item"))
    for index in reversed(range(max(0, repeated - 2), repeated)):
        if separator := SEPARATOR.match(body, start + entry.ends[entry.marks[index].item - 1]):
            return Resumption(entry, index, separator.end() - start)
    return None


def parse_rest(kind: type[R], known: Known, defaults: Defaults) -> Parsed[R] | None:
    """Parse what follows the resume point. None if the whole body must be read."""
    assert known.sent and known.at and known.heads
    (body, start, scope), (entry, _, cut) = known.sent, known.at
    rest = body[:start] + body[start + cut :]
    size = len(rest)
    may_pass_limit = not entry.values.plus(Values(size, size, size)).within(CONVERSATION_LIMIT)
    if may_pass_limit and not count_values(rest, CONVERSATION_LIMIT).plus(entry.values).within(
        CONVERSATION_LIMIT
    ):
        return None
    request, rest = split(kind, rest)
    items = request.items()
    # Otherwise the cut was in some other array, or a second key of the same name overrides this one.
    if not items or offset_in(rest, items[0]) != start:
        return None
    values = None
    if may_pass_limit:
        added = memoryview(rest)[start : offset_in(rest, items[-1]) + len(items[-1])]
        values = entry.values.plus(count_values(added, CONVERSATION_LIMIT))
    setup, setup_json = known.heads.read_setup(scope, request, defaults)
    if setup_json != entry.setup_json:
        return None
    return Parsed(request, body, rest, setup, setup_json, values, known)


def remember(
    memory: HistoryCache, sent: Sent, reading: Reading[R], tokens: Tokens, at: Resumption | None
) -> Divergence | None:
    """Keep a request for the next turn. Says how it differs from the last one, unless it extends that."""
    items = reading.parsed.request.items()
    if not at and not (items and offset_in(reading.parsed.source, items[0]) == sent.start):
        return None
    entry = _entry(sent, reading, tokens, at)
    if not entry.marks:
        return None
    previous, known_equal_ids = None, 0
    if at:
        previous, known_equal_ids = at.entry, at.entry.marks[at.mark].id_offset
    elif len(entry.marks) > 1:  # a first turn has no last one
        previous = memory.named(sent.scope, entry.names)
    memory.add(entry, len(sent.body))
    if previous is None:
        return None
    if (divergence := find_divergence(previous, entry, known_equal_ids)) is None:
        memory.remove(previous)  # a fork, though, leaves its parent to go on
    return divergence


def _entry(sent: Sent, reading: Reading[R], tokens: Tokens, at: Resumption | None) -> CachedRequest:
    cut = at.cut if at else 0
    ends = item_ends(reading.parsed.source, sent.start, reading.parsed.request.items(), base=cut)
    items = memoryview(sent.body)[sent.start : sent.start + ends[-1]]
    values = reading.parsed.values or count_values(items[cut:], CONVERSATION_LIMIT)
    if at:
        parent = at.entry
        marks = parent.marks[: at.mark + 1]
        known_items = marks[-1].item
        hashes = parent.hashes[: hashes_within(parent.ends[known_items - 1])]
        ends, setup_json = parent.ends[:known_items] + ends, parent.setup_json
        names = parent.names if at.mark else (parent.names[0], *_names(sent.scope, reading.opening)[1:])
        values = reading.parsed.values or parent.values.plus(values)
    else:
        marks, known_items, hashes = [], 0, []
        setup_json, names = reading.parsed.setup_json, _names(sent.scope, reading.opening)
    known_ids = 0 if reading.known_ids is None else len(reading.known_ids)
    marks += [
        ResumePoint(known_items + item, known_ids + tokens.control_offsets[control], state)
        for item, control, state in reading.checkpoints()
    ]
    hashes += list(hash_messages(sent.scope, items, hashes))
    return CachedRequest(
        sent.scope, items, hashes, ends, marks, tokens.ids, tokens.buffer, setup_json, values, names
    )


def _names(scope: str, turns: list[Turn]) -> tuple[int, ...]:
    """Digests of the user's first words and of the first reply's calls. An edit rarely changes both."""
    words: list[object] = []
    calls: tuple[ToolCall, ...] = ()
    for turn in turns:
        if isinstance(turn, Assistant):
            calls = turn.calls
            break
        if isinstance(turn, User):
            words += len(turn.text), turn.text[:2048], turn.text[-2048:]
    parts = [words, calls] if calls else [words]
    return tuple(xxh3_64_intdigest(msgspec.json.encode((scope, part))) for part in parts)
