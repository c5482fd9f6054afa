"""The simulated engine's loop. A step prefills one chunk and gives every decoding request a token."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from scheduler_bridge.engines.interface import Cancel, Channel, Flush, Start, Stop
from scheduler_bridge.engines.sim.cache import BlockCache
from scheduler_bridge.engines.sim.replies import Replies
from scheduler_bridge.images.pictures import Pictures
from scheduler_bridge.images.vision import offering_images, read_vision
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import (
    Constraint,
    EngineInfo,
    EngineStats,
    Finish,
    Ids,
    Logprobs,
    Output,
    Sampling,
    Submit,
)
from scheduler_bridge.settings import SchedulerSettings

CAPABILITIES = frozenset({"constraints", "thinking_budget", "exact_resume", "prompt_logprobs", "zero_tokens"})
DEFAULT_CACHE_TOKENS = 32 * 2**20
DEFAULT_CHUNK_TOKENS = 8192


@dataclass(slots=True)
class _Request:
    sampling: Sampling
    ids: Ids
    cache_salt: str | None
    reply: Iterator[int]
    cached_tokens: int
    to_prefill: int
    prompt_logprobs: list[Logprobs]  # until the first output takes them
    generated: list[int] = field(default_factory=list)


class Sim:
    """An engine without a model, for load and fault tests. It gives scripted replies or filler."""

    max_batch_requests = None
    grammars = None

    def __init__(self, settings: SchedulerSettings, files: ModelFiles) -> None:
        context_length = settings.context_length or files.context_length
        info = EngineInfo(
            engine="sim",
            context_length=context_length,
            max_prompt_tokens=context_length - 1,
            vocab_size=files.vocab_size,
            graph_max_context=settings.cuda_graph_prefill_max_context,
            capabilities=CAPABILITIES,
        )
        vision = read_vision(files)
        self.info = offering_images(info, vision)
        self._pictures = vision and Pictures(vision)
        self._settings = settings
        self._eos_ids = files.eos_ids
        self._replies = Replies(files, settings.sim_replies)
        self._cache = BlockCache(settings.cache_tokens or DEFAULT_CACHE_TOKENS)
        self._requests: dict[str, _Request] = {}

    def why_unable(self, request: Submit) -> None:
        return None

    def check(self, constraint: Constraint) -> None:
        """Constraints are accepted, and not enforced."""

    def run(self, channel: Channel) -> None:
        while True:
            channel.stats = EngineStats(self._cache.used_tokens, self._cache.capacity_tokens)
            for command in channel.receive(0 if self._requests else None):
                match command:
                    case Start(request, ids):
                        if request.images and (error := self._why_unseen(request)):
                            channel.send([Output(request.id, finish="error", error=error, invalid=True)])
                        else:
                            self._start(request, ids)
                    case Cancel(request_id) if request_id in self._requests:
                        self._end(request_id)
                    case Flush(done):
                        self._cache.clear()
                        done.set_result(True)
                    case Stop():
                        return
            if self._requests:
                if cost_s := self._prefill() + self._settings.sim_token_ms / 1000:
                    time.sleep(cost_s)
                ready = [pair for pair in self._requests.items() if not pair[1].to_prefill]
                channel.send([self._decode(request_id, request) for request_id, request in ready])

    def _why_unseen(self, request: Submit) -> str | None:
        """Make each picture as for a real engine, which checks its digest and its count of tokens."""
        assert self._pictures
        try:
            for image in request.images:
                self._pictures.get(request.owner, image)
        except ValueError as error:
            return str(error)
        return None

    def _start(self, request: Submit, ids: Ids) -> None:
        sampling, cached = request.sampling, self._cache.visit(ids, request.cache_salt)
        scores = []
        if (first := sampling.prompt_logprobs_from) is not None:
            cached = min(cached, first - 1)
            scores = [self._logprobs(token, sampling) for token in ids[first:].tolist()]
        reply = self._replies.reply_to(ids, request.resumed)
        if request.sampling.logit_bias:
            reply = self._replies.without_forbidden(reply, request.sampling.logit_bias)
        self._requests[request.id] = _Request(
            sampling, ids, request.cache_salt, reply, cached, len(ids) - cached, scores
        )

    def _end(self, request_id: str) -> None:
        request = self._requests.pop(request_id)
        self._cache.add_reply(request.ids, request.generated, request.cache_salt)

    def _prefill(self) -> float:
        """Advance the oldest prompts by one chunk, and return what that costs in seconds."""
        speed = self._settings.sim_prefill_tokens_per_s
        chunk = self._settings.chunked_prefill_size or DEFAULT_CHUNK_TOKENS
        done = 0
        for request in self._requests.values():
            tokens = min(request.to_prefill, chunk - done) if speed else request.to_prefill
            request.to_prefill -= tokens
            done += tokens
        return done / speed if speed else 0.0

    def _decode(self, request_id: str, request: _Request) -> Output:
        sampling, scores = request.sampling, request.prompt_logprobs
        if not sampling.max_tokens:
            del self._requests[request_id]
            return Output(request_id, [], "length", request.cached_tokens, prompt_logprobs=scores)
        token, request.prompt_logprobs = next(request.reply), []
        request.generated.append(token)
        generated = len(request.generated)
        stops = token in sampling.stop_ids or (token in self._eos_ids and not sampling.ignore_eos)
        finish: Finish | None = None
        if stops and generated > sampling.min_tokens:
            finish = "stop"
        elif generated == sampling.max_tokens:
            finish = "length"
        if finish:
            self._end(request_id)
        cached = request.cached_tokens if generated == 1 else None
        logprobs = [] if sampling.top_logprobs is None else [self._logprobs(token, sampling)]
        return Output(request_id, [token], finish, cached, logprobs, prompt_logprobs=scores)

    def _logprobs(self, token: int, sampling: Sampling) -> Logprobs:
        """Made up: the chosen id has half the probability, and each id after it half of what is left."""

        def logprob(other: int) -> float:
            return -0.693 * (1 + (other - token) % self.info.vocab_size)

        top = [(token + rank) % self.info.vocab_size for rank in range(sampling.top_logprobs or 0)]
        scored = [[(each, logprob(each)) for each in ids] for ids in (top, sampling.logprob_ids)]
        return Logprobs(logprob(token), *scored)
