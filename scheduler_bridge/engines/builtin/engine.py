"""The loop: take commands, run one step of the model, sample, report."""

import logging
import math
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from scheduler_bridge.engines.builtin.batcher import Batcher
from scheduler_bridge.engines.builtin.model import Model
from scheduler_bridge.engines.builtin.prefixes import PrefixCache
from scheduler_bridge.engines.builtin.rules import ReplyRules
from scheduler_bridge.engines.builtin.sampling import Sampler
from scheduler_bridge.engines.builtin.sequence import TokenSequence
from scheduler_bridge.engines.interface import Cancel, Channel, Flush, Start, Stop
from scheduler_bridge.grammars.client import grammars_for
from scheduler_bridge.grammars.errors import BadGrammar
from scheduler_bridge.grammars.matcher import Matcher, await_masks
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Finish, Logprobs, Output, Submit

log = logging.getLogger(__name__)

# What one request's settings can raise, in our code or torch's, and what its grammar's sockets can.
REQUEST_FAULTS = (ArithmeticError, LookupError, OSError, RuntimeError, TypeError, ValueError)
MASK_PATIENCE_S = 0.005  # a step waits this long for new masks, and then runs without those replies
IDLE_POLL_S = 0.02  # between looks at the commands, while every reply waits for its mask


@dataclass(frozen=True)
class Reply:
    sequence: TokenSequence
    rules: ReplyRules
    sampler: Sampler


class BuiltinEngine:
    """Forebay's own engine: continuous batching over a paged prefix cache, in PyTorch."""

    def __init__(self, model: Model, files: ModelFiles, device: torch.device, info: EngineInfo) -> None:
        self.info = info
        self.max_batch_requests = model.capacity.slots
        self._model, self._device, self._eos_ids = model, device, files.eos_ids
        self.grammars = grammars_for(files)
        self.grammars.keeps_compiled = True
        self._think_end_id = files.added_tokens.get("</think>")
        self._cache = PrefixCache(model.capacity, model.snapshots)
        self._batcher = Batcher(model.capacity, self._cache)
        self._replies: dict[str, Reply] = {}
        self._outputs: list[Output] = []
        self._arrivals = count()
        self._graph_steps = self._eager_steps = 0

    def why_unable(self, request: Submit) -> None:
        return None

    def check(self, constraint: Constraint) -> None:
        self.grammars.check(constraint)

    @torch.inference_mode()
    def run(self, channel: Channel) -> None:
        while True:
            channel.stats = self._stats()
            outputs, self._outputs = self._outputs, []
            channel.send(outputs)
            for command in channel.receive(0 if self._replies else None):
                match command:
                    case Start():
                        self._start(command)
                    case Cancel():
                        self._drop(command.id)
                    case Flush():
                        self._cache.flush()
                        command.done.set_result(True)
                    case Stop():
                        for request_id in list(self._replies):
                            self._drop(request_id)
                        return
            if self._replies:
                self._step()

    def _start(self, start: Start) -> None:
        request, ids, vocab_size = start.request, start.ids, self.info.vocab_size
        try:
            self._check_limits(start)
            sequence = TokenSequence(request, ids, next(self._arrivals), self.info.context_length)
            matcher = self.grammars.matcher(request.constraint) if request.constraint else None
            resumed = ids[len(ids) - request.resumed :].tolist()
            if not request.reasoning and self._think_end_id in resumed:
                # It has left its reasoning, which the constraint does not cover.
                resumed = resumed[resumed.index(self._think_end_id) + 1 :]
            rules = ReplyRules(request, resumed, matcher, self._eos_ids, vocab_size)
            sampler = Sampler(request.sampling, ids, request.resumed, vocab_size, self._device)
        except REQUEST_FAULTS as error:
            self._fail(request.id, str(error))
        else:
            self._replies[request.id] = Reply(sequence, rules, sampler)
            self._batcher.add(sequence)

    def _check_limits(self, start: Start) -> None:
        """On a GPU a bad index kills the process instead of raising, so none may get that far."""
        sampling, info = start.request.sampling, self.info
        if not 0 < len(start.ids) <= info.max_prompt_tokens:
            raise ValueError(f"the prompt has {len(start.ids)} tokens; send 1 to {info.max_prompt_tokens}")
        if sampling.max_tokens < 0:
            raise ValueError(f"max_tokens is {sampling.max_tokens}; the least is 0")
        for each in (int(start.ids.max()), *sampling.logit_bias, *sampling.logprob_ids):
            if not 0 <= each < info.vocab_size:
                raise ValueError(f"the request names id {each}; ids run from 0 to {info.vocab_size - 1}")

    def _await_masks(self) -> dict[TokenSequence, Matcher]:
        """The sequences whose next mask is still not there. A step waits for each mask only once."""
        matchers = {
            each.sequence: matcher for each in self._replies.values() if (matcher := each.rules.matcher)
        }
        await_masks([matcher for matcher in matchers.values() if matcher.ask()], MASK_PATIENCE_S)
        return {sequence: matcher for sequence, matcher in matchers.items() if not matcher.is_ready()}

    def _step(self) -> None:
        late = self._await_masks()
        if not (plan := self._batcher.plan(late)):
            await_masks(late.values(), IDLE_POLL_S, any_will_do=True)
            return
        try:
            step = self._model.step(list(plan.values()))
        except torch.OutOfMemoryError:
            longest = max(plan.values(), key=lambda chunk: len(chunk.ids) * chunk.end)
            log.warning("out of memory at a context of %d; lower --chunked-prefill-size", longest.end)
            # The step may have changed any of its sequences' state, so none of them can go on.
            for sequence in plan:
                self._fail(sequence.id, "the engine ran out of memory")
            return
        if not all(sequence.decoding for sequence in plan):
            self._graph_steps += step.graph
            self._eager_steps += not step.graph
        due = []
        by_chunk = step.logits.split_with_sizes([chunk.logit_rows for chunk in plan.values()])
        for (sequence, chunk), logits in zip(plan.items(), by_chunk, strict=True):
            reply = self._replies[sequence.id]
            self._cache.advance(sequence, chunk.slot, chunk.end)
            if not self._score_prompt(reply, logits) or chunk.end < sequence.length:
                continue
            if sequence.length < sequence.max_length:
                due.append((reply, logits[-1]))
            else:
                self._report(sequence, [], "length", [])
        self._sample(due)

    def _score_prompt(self, reply: Reply, logits: Tensor) -> bool:
        """Keep the logprobs of the prompt ids that these logits predict. False if the request has failed."""
        sequence = reply.sequence
        tokens = sequence.ids[sequence.logits_from + 1 : min(sequence.computed + 1, sequence.prompt_length)]
        if not len(tokens):
            return True
        try:
            scores = reply.sampler.logprobs(logits[: len(tokens)], tokens.tolist())
            if not all(math.isfinite(each.chosen) for each in scores):
                raise ValueError("the prompt's logits are not finite")
        except REQUEST_FAULTS as error:
            self._fail(sequence.id, str(error))
            return False
        sequence.prompt_logprobs += scores
        return True

    def _sample(self, due: list[tuple[Reply, Tensor]]) -> None:
        scored, scores = [], []
        for reply, logits in due:
            try:
                scores.append(reply.sampler.scores(logits, reply.rules.allowed(), reply.sequence.length))
                scored.append((reply, logits))
            except BadGrammar as error:
                self._fail(reply.sequence.id, str(error), invalid=True)
            except REQUEST_FAULTS as error:
                self._fail(reply.sequence.id, str(error))
        if not scored:
            return
        best = torch.stack(scores).max(1)
        for (reply, logits), token, score in zip(
            scored, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            try:
                if not math.isfinite(score):
                    raise ValueError(
                        "no token can come next: all are ruled out, or the logits are not finite"
                    )
                self._emit(reply, token, logits)
            except REQUEST_FAULTS as error:
                self._fail(reply.sequence.id, str(error))

    def _emit(self, reply: Reply, token: int, logits: Tensor) -> None:
        sequence = reply.sequence
        sequence.append(token)
        reply.sampler.take(token)
        finish: Finish | None = None
        if reply.rules.take(token):
            finish = "stop"
        elif sequence.length == sequence.max_length:
            finish = "length"
        self._report(sequence, [token], finish, reply.sampler.logprobs(logits[None], [token]))

    def _report(
        self, sequence: TokenSequence, ids: list[int], finish: Finish | None, logprobs: list[Logprobs]
    ) -> None:
        is_first = sequence.length - len(ids) == sequence.prompt_length
        cached_tokens, scores = (sequence.cached_tokens, sequence.prompt_logprobs) if is_first else (None, [])
        self._outputs.append(
            Output(sequence.id, ids, finish, cached_tokens, logprobs, prompt_logprobs=scores)
        )
        if finish:
            self._drop(sequence.id)

    def _fail(self, request_id: str, reason: str, *, invalid: bool = False) -> None:
        self._drop(request_id)
        self._outputs.append(
            Output(request_id, finish="error", error=reason.partition("\n")[0], invalid=invalid)
        )

    def _drop(self, request_id: str) -> None:
        if reply := self._replies.pop(request_id, None):
            self._batcher.remove(reply.sequence)
            reply.rules.close()

    def _stats(self) -> EngineStats:
        return EngineStats(
            cache_used_tokens=self._cache.used_tokens,
            cache_capacity_tokens=self._model.capacity.cache_tokens,
            preemptions=self._batcher.preemptions,
            graph_prefill_steps=self._graph_steps,
            eager_prefill_steps=self._eager_steps,
        )
