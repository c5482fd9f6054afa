"""From logits to the next id.

Sampling adds Gumbel noise and takes the maximum. A seeded request's noise depends on its seed and
position alone, so batching, preemption and a move to another scheduler leave its reply unchanged.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_bridge.protocol import Ids, Logprobs, Sampling

LOWEST_LOGPROB = -9999.0
HIGHEST_SCORE = 1e30  # a tiny repetition penalty would overflow float32


class Sampler:
    """Picks one request's next ids by its sampling settings, and keeps the counts for its penalties."""

    def __init__(
        self, sampling: Sampling, ids: Ids, resumed: int, vocab_size: int, device: torch.device
    ) -> None:
        def counts(of: Ids) -> Tensor:
            return torch.from_numpy(np.bincount(of, minlength=vocab_size)).to(device, torch.float32)

        self._sampling = sampling
        self._seen = counts(ids) > 0 if sampling.repetition_penalty != 1 else None
        penalized = sampling.frequency_penalty or sampling.presence_penalty
        self._generated = counts(ids[len(ids) - resumed :]) if penalized else None
        self._bias = None
        if bias := sampling.logit_bias:
            self._bias = torch.zeros(vocab_size, device=device)
            self._bias[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32, device=device)

    def scores(self, logits: Tensor, allowed: NDArray[np.bool_] | None, position: int) -> Tensor:
        """[vocabulary] the id with the highest score comes next."""
        sampling = self._sampling
        scores = self._penalize(logits)
        if allowed is not None:
            scores = scores.where(torch.from_numpy(allowed).to(scores.device), -torch.inf)
        if not sampling.temperature:
            return scores
        scores = self._truncate((scores - scores.max()) / sampling.temperature)
        if sampling.seed is None:
            noise = torch.empty_like(scores).exponential_()
        else:
            generator = np.random.default_rng([position, sampling.seed])
            noise = torch.from_numpy(generator.standard_exponential(len(scores), np.float32))
        return scores - noise.to(scores.device).clamp(min=1e-20).log()

    def take(self, token: int) -> None:
        if self._seen is not None:
            self._seen[token] = True
        if self._generated is not None:
            self._generated[token] += 1

    def logprobs(self, logits: Tensor, tokens: list[int]) -> list[Logprobs]:
        """An entry for each token, from its row of `logits`, if the request asked for them."""
        top_count, wanted = self._sampling.top_logprobs, self._sampling.logprob_ids
        if top_count is None:
            return []
        logprobs = logits.log_softmax(1).clamp_(min=LOWEST_LOGPROB)
        top = logprobs.topk(min(top_count, logprobs.shape[1]))
        named = logprobs.gather(1, torch.tensor([[token, *wanted] for token in tokens], device=logits.device))
        rows = zip(named.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
        return [
            Logprobs(chosen, list(zip(ids, values, strict=True)), list(zip(wanted, requested, strict=True)))
            for (chosen, *requested), ids, values in rows
        ]

    def _penalize(self, scores: Tensor) -> Tensor:
        sampling = self._sampling
        if self._seen is not None:
            penalty = sampling.repetition_penalty
            penalized = torch.where(scores > 0, scores / penalty, scores * penalty)
            scores = penalized.clamp(max=HIGHEST_SCORE).where(self._seen, scores)
        if self._generated is not None:
            scores = scores - sampling.frequency_penalty * self._generated
            scores = scores - sampling.presence_penalty * self._generated.sign()
        return scores if self._bias is None else scores + self._bias

    def _truncate(self, scores: Tensor) -> Tensor:
        """Top-k, then top-p, then min-p, of scores whose maximum is 0."""
        sampling = self._sampling
        if sampling.top_k or sampling.top_p < 1:
            best, ids = scores.topk(min(sampling.top_k or len(scores), len(scores)))
            if sampling.top_p < 1:
                best[1:].masked_fill_(best.softmax(0).cumsum(0)[:-1] >= sampling.top_p, -torch.inf)
            scores = torch.full_like(scores, -torch.inf).scatter_(0, ids, best)
        if sampling.min_p:
            scores = scores.masked_fill(scores.exp() < sampling.min_p, -torch.inf)
        return scores
