"""Cache admission for all of a scheduler's ranks. Requests are known here by their wire ids."""

from collections import OrderedDict
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_bridge.prefix_hashes import POSITIONS, PrefixHasher
from scheduler_bridge.protocol import EngineStats, Ids, Limits, Output, Submit
from scheduler_bridge.server.cache_admission.rank import MAX_UNSTREAMED_WAIT_S, MAX_WAIT_S, Rank, Turn
from scheduler_bridge.server.queue import constraint_tokens

MIN_TOKENS = 2048  # a shorter prompt is cheap to prefill again, and evicts little
MAX_HASHERS = 1024
EARLY_S = 3.0  # a turn is due this long before its bound, because decisions are not made at every moment


class Released(NamedTuple):
    id: str
    rank: int  # it may be another than the request named


class _Held(NamedTuple):
    request: Submit
    ids: Ids
    hashes: list[int]

    @property
    def tokens(self) -> int:
        """Its memory, counted as in the queue."""
        return len(self.ids) + (constraint_tokens(self.request.constraint) if self.request.constraint else 0)


class CacheAdmission:
    """Each request passes `arrive`, then `start`, `observe` for its outputs, and `leave`.

    It learns the cache's size from `tick`. Without ticks it follows no request and holds none.
    """

    def __init__(self, ranks: int, limits: Limits, host_cache_ratio: float = 0.0) -> None:
        self.turns: dict[str, Turn] = {}  # every request that it follows
        self.is_holding = False  # on any rank
        self.held_tokens = 0
        self._held: dict[str, _Held] = {}  # oldest first
        self._ranks = [Rank() for _ in range(ranks)]
        self._limits = limits
        # A tier in host memory holds copies of what the GPU holds, so the two do not add up.
        self._tiers = max(1.0, host_cache_ratio)
        self._hashers: OrderedDict[tuple[bytes, int, str | None], PrefixHasher] = OrderedDict()

    @property
    def held_requests(self) -> int:
        return len(self._held)

    def arrive(self, request: Submit, ids: Ids, peer: bytes, now: float) -> bool:
        """Whether the request must wait, until `tick` releases it."""
        rank = self._ranks[request.rank or 0]
        if not MIN_TOKENS <= len(ids) <= rank.capacity_tokens:
            return False
        if request.sampling.prompt_logprobs_from is not None:  # scoring a prompt computes it again anyway
            return False
        hashes = self._hashes(request, ids, peer)
        limits, held = self._limits, _Held(request, ids, hashes)
        line_is_full = (
            len(self._held) >= limits.max_queued_requests
            or self.held_tokens + held.tokens > limits.max_queued_tokens
        )
        # A resumed reply has begun, and its reader would see it stall.
        may_wait = not (request.resumed or line_is_full)
        due_at = now + (MAX_WAIT_S if request.streamed else MAX_UNSTREAMED_WAIT_S) - EARLY_S
        turn = rank.arrive(request.owner, request.priority, hashes, ids, due_at if may_wait else None, now)
        self.turns[request.id] = turn
        if turn.is_held:
            self._held[request.id] = held
            self.held_tokens += held.tokens
        return turn.is_held

    def start(self, request_id: str, now: float) -> None:
        if turn := self.turns.get(request_id):
            turn.started_at = now

    def observe(self, turn: Turn, output: Output, now: float) -> Output:
        """Returns the output to send on. A turn's first one says how long it was held."""
        turn.reply_tokens += len(output.ids)
        is_first = turn.prefill_s is None
        if (is_first or output.cached_tokens is not None) and output.finish != "error":
            turn.rank.observe(turn, output, now)
        return replace(output, held_ms=round(turn.held_s * 1000)) if is_first and turn.held_s else output

    def leave(self, request_id: str, now: float) -> None:
        if turn := self.turns.pop(request_id, None):
            turn.rank.leave(turn, now)
            if held := self._held.pop(request_id, None):
                self.held_tokens -= held.tokens

    def tick(self, stats: EngineStats, now: float) -> list[Released]:
        capacity = int(stats.cache_capacity_tokens * self._tiers) // len(self._ranks)
        changed = False
        for rank in self._ranks:
            rank.capacity_tokens = capacity
            changed |= rank.tick(now)
        if not changed:
            return []
        if self._held and len(self._ranks) > 1:
            self._move_to_free_ranks(now)
        return self._released()

    def release_all(self, now: float) -> list[Released]:
        for rank in self._ranks:
            rank.stop_holding(now)
        return self._released()

    def flush(self) -> None:
        for rank in self._ranks:
            rank.flush()

    def tokens_ahead(self, rank_number: int, hashes: list[int]) -> int:
        """What a prompt would wait for at this rank, as the tokens of a backlog that routing avoids."""
        rank, prompt_tokens = self._ranks[rank_number], POSITIONS[max(0, len(hashes) - 1)]
        if not rank.is_holding or prompt_tokens < MIN_TOKENS or rank.has_place_for(hashes):
            return 0
        waiting = sum(turns[-1].prompt_tokens for turns in rank.line.values())
        return waiting + (rank.capacity_tokens if waiting or rank.unplaced_tokens < prompt_tokens else 0)

    def _released(self) -> list[Released]:
        self.is_holding = any(rank.is_holding for rank in self._ranks)
        released = [
            Released(request_id, self._ranks.index(turn.rank))
            for request_id in self._held
            if not (turn := self.turns[request_id]).is_held
        ]
        for each in released:
            self.held_tokens -= self._held.pop(each.id).tokens
        return released

    def _move_to_free_ranks(self, now: float) -> None:
        """A conversation that waits has lost its prefix, or soon will, so any rank with room will do."""
        free = {rank: rank.free_tokens(now) for rank in self._ranks if not rank.line}
        line = sorted(self._held.values(), key=lambda held: -held.request.priority) if free else ()
        for request, ids, hashes in line:
            turn, roomiest = self.turns[request.id], max(free, key=free.__getitem__)
            if not turn.is_held or turn.conversation.open_turns > 1:
                continue
            if free[roomiest] < len(ids):
                return
            free[roomiest] -= len(ids)
            turn.rank.leave(turn, now)
            moved = roomiest.arrive(request.owner, request.priority, hashes, ids, None, now)
            moved.held_s = now - turn.arrived_at
            self.turns[request.id] = moved

    def _hashes(self, request: Submit, ids: Ids, peer: bytes) -> list[int]:
        """Not the request's own: `Conversations` would raise on hashes that do not belong to their ids."""
        if request.buffer_number is None:
            return PrefixHasher(request.cache_salt).hashes(ids)
        key = peer, request.buffer_number, request.cache_salt
        hasher = self._hashers.pop(key, None) or PrefixHasher(request.cache_salt)
        self._hashers[key] = hasher
        if len(self._hashers) > MAX_HASHERS:
            self._hashers.popitem(last=False)
        return hasher.hashes(ids)
