"""Which ids a reply may take next, and when it stops: constraint, thinking budget and stop ids."""

import numpy as np
from numpy.typing import NDArray

from scheduler_bridge.grammars.matcher import Matcher
from scheduler_bridge.protocol import Submit


class ReplyRules:
    """Follows one reply id by id, to limit what may come next and to say when it has ended."""

    def __init__(
        self,
        request: Submit,
        resumed: list[int],
        matcher: Matcher | None,
        eos_ids: frozenset[int],
        vocab_size: int,
    ) -> None:
        sampling = request.sampling
        self._matcher, self._vocab_size = matcher, vocab_size
        self._reasoning = request.reasoning  # None once it has ended
        self._eos_ids = list(eos_ids)
        self._stop_ids = {*sampling.stop_ids, *(() if sampling.ignore_eos else eos_ids)}
        self._min_tokens = sampling.min_tokens
        self._taken = 0  # the request's budgets already leave out what was resumed
        for token in resumed:
            self._follow(token)

    @property
    def matcher(self) -> Matcher | None:
        """The matcher whose mask must be ready before `allowed` is called."""
        return None if self._reasoning else self._matcher

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def allowed(self) -> NDArray[np.bool_] | None:
        """[vocabulary] which ids may come next; None if all."""
        reasoning, early = self._reasoning, self._taken < self._min_tokens
        if reasoning and reasoning.budget is not None and self._taken >= reasoning.budget:
            return np.asarray(np.arange(self._vocab_size) == reasoning.end_id)
        if self._matcher and not reasoning:
            allowed = self._matcher.allowed()
        elif self._matcher or early:
            allowed = np.ones(self._vocab_size, np.bool_)
            if self._matcher:
                allowed[self._eos_ids] = False  # the constrained answer is still to come
        else:
            return None
        stops = list(self._stop_ids)
        # A complete grammar may leave nothing but a stop, and then wins over `min_tokens`.
        if early and np.count_nonzero(allowed) > np.count_nonzero(allowed[stops]):
            allowed[stops] = False
        return allowed

    def take(self, token: int) -> bool:
        """Move past `token`, and say whether it stops the reply."""
        self._taken += 1
        self._follow(token)
        return token in self._stop_ids or bool(self._matcher and self._matcher.ended)

    def _follow(self, token: int) -> None:
        if self._reasoning:
            if token == self._reasoning.end_id:
                self._reasoning = None
        elif self._matcher:
            self._matcher.accept(token)
