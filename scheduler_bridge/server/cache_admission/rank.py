"""One rank's places: when to begin holding turns, which ones wait, and when to stop."""

import math
from dataclasses import dataclass

from scheduler_bridge.protocol import Ids, Output
from scheduler_bridge.server.cache_admission.conversations import Conversation, Conversations
from scheduler_bridge.server.cache_admission.deciding import Cache, Claim, Footprint, decide
from scheduler_bridge.server.cache_admission.gauge import MAX_KEEP_S, MOST_USABLE, Gauge

# Agents give up after 300 s or more. Without keep-alives, a proxy may do so after 60 s.
MAX_WAIT_S, MAX_UNSTREAMED_WAIT_S = 240.0, 45.0
# Engines cache whole blocks, so a smaller shortfall is no eviction.
MIN_LOST_TOKENS, MIN_LOST_SHARE = 1024, 0.125
SPARE = 0.06  # of the cache
CALM_KEEPS = 8  # holding ends once nobody has lacked room for this many times `keep_s`
DECISION_GAP_S = 0.0005  # for each conversation, so that deciding takes a small part of a core
MAX_DECISION_GAP_S = 2.0  # however many there are, so that a turn that is due leaves within its bound
RETRY_S = 600.0  # after holding has not helped


@dataclass(slots=True, eq=False)
class Turn:
    """One request of a conversation."""

    rank: "Rank"
    conversation: Conversation
    prompt_tokens: int
    expected_tokens: int  # that the engine should still have
    arrived_at: float
    due_at: float
    had_place: bool
    is_held: bool = False
    held_s: float = 0.0
    started_at: float | None = None
    prefill_s: float | None = None  # None until its first output
    reply_tokens: int = 0


class Rank:
    """It only watches, until the engine shows that conversations are evicting each other."""

    def __init__(self) -> None:
        self.capacity_tokens = 0
        self.is_holding = False
        self.line: dict[Conversation, list[Turn]] = {}  # the turns that wait, oldest first
        self.unplaced_tokens = 0  # what places had left free, at the last decision
        self._conversations = Conversations()
        self._gauge = Gauge()
        self._is_suspect = False
        self._first_output_at = self._overfull_at = self._waited_at = self._retry_at = -math.inf
        self._decide_at = -math.inf

    def arrive(
        self, owner: str, priority: int, hashes: list[int], ids: Ids, due_at: float | None, now: float
    ) -> Turn:
        """A turn without `due_at` is never held."""
        conversation = self._conversations.open_turn(owner, hashes, ids)
        conversation.priority = priority
        if conversation.open_turns == 1 and conversation.computed_tokens:
            conversation.pause_s = now - conversation.used_at
        had_place = self.is_holding and conversation.placed_at is not None
        turn = Turn(self, conversation, len(ids), conversation.computed_tokens, now, due_at or now, had_place)
        if self.is_holding and not had_place and due_at is not None:
            turn.is_held = True
            self.line.setdefault(conversation, []).append(turn)
        elif not had_place and conversation not in self.line:
            conversation.placed_at = now
        return turn

    def observe(self, turn: Turn, output: Output, now: float) -> None:
        """Take a turn's first output, and the one that has `cached_tokens`."""
        if turn.prefill_s is None:
            # Engines prefill in order, so this one's time began when the last one's ended.
            turn.prefill_s = now - max(turn.started_at or turn.arrived_at, self._first_output_at)
            self._first_output_at = now
            turn.conversation.computed_tokens = min(turn.prompt_tokens, turn.conversation.end[0])
        if output.cached_tokens is None:
            return
        gauge, conversation = self._gauge, turn.conversation
        gauge.note_prefill(turn.prompt_tokens - output.cached_tokens, turn.prefill_s)
        if not turn.expected_tokens or conversation.pause_s is None or not self._is_lively(conversation):
            return
        lost = turn.expected_tokens - output.cached_tokens
        lost = lost if lost > max(MIN_LOST_TOKENS, MIN_LOST_SHARE * turn.expected_tokens) else 0
        gauge.note_return(conversation.pause_s, lost, now)
        self._is_suspect |= lost > 0
        if turn.had_place and self._overfull_at < conversation.used_at and self._is_usual(conversation):
            gauge.note_promise(was_kept=not lost)

    def leave(self, turn: Turn, now: float) -> None:
        conversation = turn.conversation
        if turn.is_held:
            self.line[conversation].remove(turn)
            if not self.line[conversation]:
                del self.line[conversation]
        elif turn.prefill_s is not None:
            conversation.used_at, conversation.reply_tokens = now, turn.reply_tokens
        self._conversations.close_turn(conversation, now)
        self._conversations.forget_idle(now - MAX_KEEP_S)

    def tick(self, now: float) -> bool:
        """Decide, if there is cause to. False if neither the line nor `is_holding` has changed."""
        if not self.is_holding:
            if not (self._is_suspect and self._should_hold(now)):
                return False
            self.is_holding, self._waited_at, self._decide_at = True, now, now
        if self._gauge.is_beyond_help:
            self._retry_at = now + RETRY_S
            self.stop_holding(now)
            return True
        if now < self._decide_at:
            return False
        self._decide(now)
        # Every newcomer stands in line until the next decision. Only those that it leaves there lack room.
        if self.line:
            self._waited_at = now
        elif now - self._waited_at > CALM_KEEPS * self._keep_s:
            self.stop_holding(now)
        return True

    def stop_holding(self, now: float) -> None:
        for conversation in list(self.line):
            self._admit(conversation, now)
        self.is_holding = False
        self._gauge.start_over()

    def flush(self) -> None:
        """The engine has emptied its cache, so the next misses are no evictions."""
        for conversation in self._conversations:
            conversation.computed_tokens = 0

    def free_tokens(self, now: float) -> int:
        placed = (each for each in self._claims(now) if each.placed_at is not None and each.quiet_at > now)
        return self._cache().tokens - Footprint(placed).tokens

    def has_place_for(self, hashes: list[int]) -> bool:
        return any(each.placed_at is not None for each in self._conversations.likely(hashes))

    def _decide(self, now: float) -> None:
        claims = self._claims(now)
        decision = decide(list(claims), self._cache(), now)
        for claim in decision.displaced:
            claims[claim].placed_at = None
        for claim in decision.admitted:
            self._admit(claims[claim], now)
        if decision.is_overfull:
            self._overfull_at = now
        self.unplaced_tokens = decision.free_tokens
        self._decide_at = now + min(len(claims) * DECISION_GAP_S, MAX_DECISION_GAP_S)

    def _admit(self, conversation: Conversation, now: float) -> None:
        conversation.placed_at = now
        for turn in self.line.pop(conversation):
            turn.is_held, turn.held_s = False, now - turn.arrived_at

    @property
    def _keep_s(self) -> float:
        return self._gauge.keep_s(self.capacity_tokens)

    def _is_lively(self, conversation: Conversation) -> bool:
        return conversation.pause_s is not None and conversation.pause_s <= self._keep_s

    def _is_usual(self, conversation: Conversation) -> bool:
        return (conversation.pause_s or 0) <= self._gauge.usual_pause_s

    def _should_hold(self, now: float) -> bool:
        """Prefixes are lost, and taking turns would help: lively conversations alone overfill the cache."""
        self._is_suspect = False
        if now < self._retry_at or not self._gauge.is_thrashing(now):
            return False
        claims = self._claims(now).items()
        lively = Footprint(claim for claim, each in claims if self._is_lively(each) and claim.quiet_at > now)
        return lively.tokens > self.capacity_tokens

    def _cache(self) -> Cache:
        gauge, capacity = self._gauge, self.capacity_tokens
        return Cache(
            tokens=max(1, int(gauge.usable * capacity)),
            spare_tokens=int(SPARE * capacity * gauge.usable / MOST_USABLE),
            fill_s=gauge.prefill_s(capacity),
            pause_s=gauge.usual_pause_s,
            max_wait_s=MAX_WAIT_S,
        )

    def _claims(self, now: float) -> dict[Claim, Conversation]:
        keep_s, usual_pause_s = self._keep_s, self._gauge.usual_pause_s
        claims = {}
        for each in self._conversations:
            if not each.open_turns and each.placed_at is None and each.used_at < now - keep_s:
                continue
            claim = Claim(self._conversations.parts(each), each.owner, each.priority, each.placed_at)
            waiting = self.line.get(each, [])
            claim.used_at = math.inf if each.open_turns > len(waiting) else each.used_at
            if waiting:
                claim.waiting_since, claim.due_at = (
                    waiting[0].arrived_at,
                    min(turn.due_at for turn in waiting),
                )
            elif not each.open_turns:
                # A first turn may be the only one, and a person who has paused will pause again.
                claim.quiet_at = each.used_at + (keep_s if self._is_lively(each) else usual_pause_s)
            claims[claim] = each
        return claims
