"""One request's ids, and how far the model has got with them."""

from hashlib import blake2b

import numpy as np

from scheduler_bridge.protocol import ID_DTYPE, Ids, Logprobs, Submit


class TokenSequence:
    """A request inside the engine: its prompt, its reply so far, and its share of the cache."""

    def __init__(self, request: Submit, prompt: Ids, arrival: int, context_length: int) -> None:
        self.id = request.id
        self.priority = request.priority
        self.order = (-request.priority, arrival)  # lower goes first
        self.prompt_length = self.length = len(prompt)
        self.max_length = min(len(prompt) + request.sampling.max_tokens, context_length)
        self.ids = np.empty(self.max_length, ID_DTYPE)
        self.ids[: len(prompt)] = prompt
        self.cached_tokens: int | None = None  # set when it first runs
        self._scored_from = request.sampling.prompt_logprobs_from or len(prompt)
        self.prompt_logprobs: list[Logprobs] = []  # so far; they outlast a preemption

        self.slot: int | None = None  # None while it waits
        self.pages: list[int] = []
        self.computed = 0
        self.fork = 0  # where it leaves a cached prefix that lacks a snapshot

        self._names: list[bytes] = []
        self._root = blake2b(repr(request.cache_salt).encode(), digest_size=32).digest()

    @property
    def decoding(self) -> bool:
        return self.length > self.prompt_length and self.computed == self.length - 1

    @property
    def logits_from(self) -> int:
        """The first position whose logits are still needed: to score the next prompt id, or to sample."""
        unscored = self._scored_from + len(self.prompt_logprobs)
        return (unscored if unscored < self.prompt_length else self.length) - 1

    def append(self, token: int) -> None:
        self.ids[self.length] = token
        self.length += 1

    def page_names(self, page_tokens: int) -> list[bytes]:
        """A name for each full page of ids, which stands for all that comes before it too."""
        names = self._names
        for at in range(len(names) * page_tokens, self.length - page_tokens + 1, page_tokens):
            content = (names[-1] if names else self._root) + self.ids[at : at + page_tokens].tobytes()
            names.append(blake2b(content, digest_size=32).digest())
        return names
