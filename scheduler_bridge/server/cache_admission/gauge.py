"""What one rank's replies show of its cache: what a lost prefix costs, and whether prefixes are lost."""

from collections import deque

MIN_TIMED_TOKENS = 1024  # a shorter prefill's time is mostly the step's own
SPEED_MEMORY = 0.9
MAX_KEEP_S = 60.0
RECENT_TURNS, MIN_LOSSES = 8, 3
MIN_WASTED_TIME = 0.4  # the part of an engine's time that lost prefixes must take, before anybody waits
# The part of the cache that places may take. It shrinks while conversations with a place lose their prefix.
MOST_USABLE, LEAST_USABLE = 0.92, 0.4
SHRINK, REGROW = 0.96, 0.002


class Gauge:
    def __init__(self) -> None:
        self.usable = MOST_USABLE
        self._prefilled_tokens = self._prefill_s = 0.0
        self._turns: deque[tuple[float, int]] = deque(maxlen=RECENT_TURNS)  # when, and the tokens lost
        self._pauses_s: deque[float] = deque(maxlen=64)

    def prefill_s(self, tokens: float) -> float:
        """How long so many tokens would take; 0 until a prefill has been timed."""
        return tokens * self._prefill_s / self._prefilled_tokens if self._prefilled_tokens else 0.0

    def keep_s(self, capacity_tokens: int) -> float:
        """The longest pause through which a place is worth keeping.

        An idle conversation that takes a tenth of the cache leaves a tenth of the engine unused. Prefilling
        it again takes a tenth of the time to fill the cache. So both cost the same after that time.
        A pause that has lasted so long tends to go on, and in simulation half of it did better.
        """
        return min(self.prefill_s(capacity_tokens) / 2, MAX_KEEP_S)

    @property
    def usual_pause_s(self) -> float:
        """Nine in ten recent tool calls were no longer."""
        return sorted(self._pauses_s)[len(self._pauses_s) * 9 // 10] if self._pauses_s else 0.0

    @property
    def is_beyond_help(self) -> bool:
        """Whether prefixes are lost however few conversations there are, as with prefix caching off."""
        return self.usable <= LEAST_USABLE

    def is_thrashing(self, now: float) -> bool:
        losses = [lost for _, lost in self._turns if lost]
        return len(losses) >= MIN_LOSSES and (
            self.prefill_s(sum(losses)) >= MIN_WASTED_TIME * (now - self._turns[0][0])
        )

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_TIMED_TOKENS:
            self._prefilled_tokens = self._prefilled_tokens * SPEED_MEMORY + tokens
            self._prefill_s = self._prefill_s * SPEED_MEMORY + seconds

    def note_return(self, pause_s: float, lost_tokens: int, now: float) -> None:
        """A conversation came back soon enough for its prefix to be worth keeping."""
        self._pauses_s.append(pause_s)
        self._turns.append((now, lost_tokens))

    def note_promise(self, *, was_kept: bool) -> None:
        """A conversation came back to its place, and the cache had not been overfilled meanwhile."""
        self.usable = min(MOST_USABLE, self.usable + REGROW) if was_kept else self.usable * SHRINK

    def start_over(self) -> None:
        self.usable = MOST_USABLE
        self._turns.clear()
