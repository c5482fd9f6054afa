"""The conversations of one rank, recognised by their prompts alone: no gateway or header need say so."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from scheduler_bridge.prefix_hashes import POSITIONS, continued, prompt_end
from scheduler_bridge.protocol import Ids, PromptEnd
from scheduler_bridge.server.cache_admission.deciding import Parts

MAX_IDLE_CONVERSATIONS = 2048
MAX_ENDS = 32  # compared in one block
# A prompt that rewrites the end of a conversation's last one still continues it, if it keeps this much.
MIN_KEPT = 0.75


@dataclass(slots=True, eq=False)
class Conversation:
    owner: str
    priority: int = 0
    hashes: list[int] = field(default_factory=list)  # of its last prompt
    end: PromptEnd = (0, 0)
    computed_tokens: int = 0  # how much of that prompt the engine has had in its cache
    reply_tokens: int = 0  # of its last reply
    open_turns: int = 0  # waiting, queued or running
    used_at: float = -math.inf  # when its last reply ended
    pause_s: float | None = None  # before its last turn; None until its second
    placed_at: float | None = None


class Conversations:
    """A turn costs time for its new blocks only. Iterating gives every conversation."""

    def __init__(self) -> None:
        self._busy: dict[Conversation, None] = {}
        self._idle: OrderedDict[Conversation, float] = OrderedDict()  # since when; oldest first
        # By prefix hash: the conversations that have this prefix, and those whose prompt ends just past it.
        self._users: dict[int, set[Conversation]] = {}
        self._ends: dict[int, dict[PromptEnd, Conversation]] = {}

    def __iter__(self) -> Iterator[Conversation]:
        yield from self._idle
        yield from self._busy

    def open_turn(self, owner: str, hashes: list[int], ids: Ids) -> Conversation:
        """The conversation that this prompt continues or starts. It is now that conversation's last."""
        known = self._known_blocks(hashes)
        conversation = self._continued(owner, hashes[known - 1], POSITIONS[known - 1], ids) if known else None
        # One equal hash implies that those before it are equal too, unless it is a collision.
        if conversation is None or conversation.hashes[:known] != hashes[:known]:
            conversation, known = Conversation(owner), 0
        elif known < len(conversation.hashes):
            conversation.computed_tokens = min(conversation.computed_tokens, POSITIONS[known - 1])
        self._cut(conversation, known)
        for block in hashes[known:]:
            self._users.setdefault(block, set()).add(conversation)
        conversation.hashes = hashes
        conversation.end = prompt_end(ids, POSITIONS[len(hashes) - 1], len(ids))
        ends = self._ends.setdefault(hashes[-1], {})
        ends[conversation.end] = conversation
        if len(ends) > MAX_ENDS:
            del ends[next(iter(ends))]
        conversation.open_turns += 1
        self._idle.pop(conversation, None)
        self._busy[conversation] = None
        return conversation

    def close_turn(self, conversation: Conversation, now: float) -> None:
        conversation.open_turns -= 1
        if not conversation.open_turns:
            del self._busy[conversation]
            self._idle[conversation] = now

    def forget_idle(self, before: float) -> None:
        idle = self._idle
        while idle and (len(idle) > MAX_IDLE_CONVERSATIONS or next(iter(idle.values())) < before):
            self._cut(idle.popitem(last=False)[0], 0)

    def likely(self, hashes: list[int]) -> list[Conversation]:
        """Those that a prompt may continue, for a cache query, which has no ids."""
        if not (known := self._known_blocks(hashes)):
            return []
        users = self._users[hashes[known - 1]]
        return list(users if len(users) == 1 else self._ends.get(hashes[known - 1], {}).values())

    def parts(self, conversation: Conversation) -> Parts:
        """It is cut wherever another conversation branches off. Its last part includes a reply."""
        hashes, users = conversation.hashes, self._users
        parts, start = [], 1
        while start < len(hashes) and (sharers := len(users[hashes[start]])) > 1:
            stop = bisect_left(hashes, -sharers + 1, start, key=lambda block: -len(users[block]))
            parts.append((hashes[stop - 1], POSITIONS[stop - 1] - POSITIONS[start - 1]))
            start = stop
        own_tokens = conversation.end[0] - POSITIONS[start - 1] + conversation.reply_tokens
        return [*parts, (id(conversation), own_tokens)]

    def _known_blocks(self, hashes: list[int]) -> int:
        return bisect_left(hashes, True, key=lambda block: block not in self._users)

    def _continued(self, owner: str, block: int, position: int, ids: Ids) -> Conversation | None:
        ends = self._ends.get(block, {})
        if (end := continued(ids, position, ends)) and ends[end].owner == owner:
            return ends[end]
        if len(self._users[block]) > 1:
            return None
        (only,) = self._users[block]
        is_rewritten = only.owner == owner and not only.open_turns and position >= MIN_KEPT * only.end[0]
        return only if is_rewritten else None

    def _cut(self, conversation: Conversation, kept_blocks: int) -> None:
        """Forget where its prompt ended, and its blocks after the first `kept_blocks`."""
        if not (hashes := conversation.hashes):
            return
        ends = self._ends.get(hashes[-1], {})
        if ends.get(conversation.end) is conversation:
            del ends[conversation.end]
            if not ends:
                del self._ends[hashes[-1]]
        for block in hashes[kept_blocks:]:
            self._users[block].remove(conversation)
            if not self._users[block]:
                del self._users[block]
