"""Checks of the engine's work: its prefix cache, long prompts and the time to a first token."""

import time
from functools import cached_property
from itertools import cycle, islice

from gateway.commands.check.deployment import Deployment, Reply, new_salt, user
from gateway.commands.check.results import Failed, Finding, Skipped
from gateway.errors import excerpt

CACHED_PROMPT_TOKENS = 1024
MIN_CACHED_PROMPT_TOKENS = 512  # engines cache whole blocks, of up to 256 tokens
MIN_LONG_PROMPT_TOKENS, MAX_LONG_PROMPT_TOKENS = 2048, 131_072
LONG_PREFILL_S = 15  # the long prompt is sized to take about this long
MAX_PREFILL_TO_CAP_S = 60
MAX_SHORT_FIRST_TOKEN_S, MAX_LONG_FIRST_TOKEN_S = 30, 300
ROOM_TOKENS = 256  # for the template, a question and its answer
TURN_TOKENS = 512  # what an agent's turn adds to a cached prompt
STATS_WAIT_S = 5

FILLER = "The river runs down to the mill. The wheel turns all day. The grain is ground to flour.\n"
CODE = "7351"
NEEDLE = f"The secret code is {CODE}. Remember it.\n"

_TOO_SLOW = "see /server_info for a queue, and the engine's log for kernels that are still being compiled"


class Prefill:
    """The checks that send prompts of a chosen length. Each sizes its prompt by the speed seen so far."""

    def __init__(self, deployment: Deployment, long_prompt_tokens: int | None) -> None:
        self._deployment, self._asked_tokens = deployment, long_prompt_tokens
        self._max_tokens = deployment.info.max_req_input_len - ROOM_TOKENS
        self._tokens_per_s = 0.0
        self._long: Reply | None = None
        self._salt = new_salt()  # of the prompts around the cap, which share their prefix

    def prefix_cache(self) -> Finding:
        if self._max_tokens < MIN_CACHED_PROMPT_TOKENS:
            raise Skipped("the context is too short")
        history = [user(self._filler(min(CACHED_PROMPT_TOKENS, self._max_tokens)) + "Say OK.")]
        fields = {"max_tokens": 4, "enable_thinking": False, "cache_salt": new_salt()}
        first = self._timed(self._deployment.chat(history, **fields))
        history += [{"role": "assistant", "content": first.text or "OK"}, user("Say it again.")]
        cached = self._deployment.chat(history, **fields).cached_tokens
        found = f"the second turn reused {cached:,} tokens of the first turn's {first.prompt_tokens:,}"
        if 2 * cached < first.prompt_tokens:
            raise Failed(
                found,
                "turn the engine's prefix cache on, and give every gateway all schedulers; an attached vLLM "
                "reports hits only with --enable-prompt-tokens-details",
            )
        return Finding(found, {"prompt_tokens": first.prompt_tokens, "cached_tokens": cached})

    def recall(self) -> Finding:
        tokens = self._asked_tokens or self._long_prompt_tokens()
        text = f"{self._filler(tokens // 3)}{NEEDLE}{self._filler(tokens - tokens // 3)}"
        question = user(f"{text}\nWhat is the secret code? Answer briefly.")
        reply = self._deployment.chat([question], enable_thinking=False, cache_salt=new_salt())
        self._long = self._timed(reply)
        if CODE not in reply.text:
            raise Failed(
                f"the code {CODE}, in a prompt of {reply.prompt_tokens:,} tokens, came back as "
                f"{excerpt(reply.text, 80)}",
                "lower --context-length, or check the engine's RoPE scaling and the data type of its cache",
            )
        found = f"found a code in a prompt of {reply.prompt_tokens:,} tokens"
        return Finding(found, {"prompt_tokens": reply.prompt_tokens})

    def short_first_token(self) -> Finding:
        reply = self._deployment.chat([user("Say hello.")], max_tokens=1, cache_salt=new_salt())
        return _first_token(reply, MAX_SHORT_FIRST_TOKEN_S)

    def long_first_token(self) -> Finding:
        if self._long is None:
            raise Skipped("there is no reply to a long prompt")
        return _first_token(self._long, MAX_LONG_FIRST_TOKEN_S)

    def under_the_cap(self) -> Finding:
        end = self._cap() - 1 if self._has_room_past_the_cap() else min(CACHED_PROMPT_TOKENS, self._cap() - 1)
        finding = self._turn_ending_at(end)
        # Schedulers report their counts every second.
        deadline = time.monotonic() + STATS_WAIT_S
        while self._all_steps_were_eager():
            if time.monotonic() > deadline:
                raise Failed(
                    f"{finding.text}, but no prefill step has run in a graph",
                    "see the engine's log for why it captured no prefill graphs",
                )
            time.sleep(0.5)
        return finding

    def past_the_cap(self) -> Finding:
        if not self._has_room_past_the_cap():
            raise Skipped("the graphs cover the whole context")
        return self._turn_ending_at(self._cap() + TURN_TOKENS)

    def _has_room_past_the_cap(self) -> bool:
        return self._cap() + TURN_TOKENS <= self._deployment.info.max_req_input_len

    def _all_steps_were_eager(self) -> bool:
        """False for an engine that does not count its steps."""
        schedulers = self._deployment.read_info().schedulers
        has_graph_steps = any(each.graph_prefill_steps for each in schedulers)
        return any(each.eager_prefill_steps for each in schedulers) and not has_graph_steps

    def _cap(self) -> int:
        cap = self._deployment.info.cuda_graph_prefill_max_context
        if not cap:
            raise Skipped("the engine has no graph cap")
        return min(cap, self._deployment.info.max_req_input_len)

    def _turn_ending_at(self, end: int) -> Finding:
        """Graphs save the most on a few new tokens after a long, cached prompt. So that is what is timed."""
        allowed = max(self._tokens_per_s * MAX_PREFILL_TO_CAP_S, self._asked_tokens or MIN_LONG_PROMPT_TOKENS)
        if min(end, self._cap()) > allowed:
            raise Skipped(
                f"a prompt as long as the cap would be slow; --long-prompt-tokens {self._cap()} sends it"
            )
        ids = list(islice(cycle(self._filler_ids), end))
        fields = {"sampling_params": {"max_new_tokens": 1}, "cache_salt": self._salt}
        self._deployment.post("/generate", input_ids=ids[: max(1, end - TURN_TOKENS)], **fields)
        started = time.monotonic()
        cached = self._deployment.post("/generate", input_ids=ids, **fields)["meta_info"]["cached_tokens"]
        seconds = time.monotonic() - started
        found = f"{seconds:.2f} s for {end - cached:,} new tokens after {cached:,} cached"
        if seconds > MAX_SHORT_FIRST_TOKEN_S:
            raise Failed(f"{found}; at most {MAX_SHORT_FIRST_TOKEN_S} s", _TOO_SLOW)
        return Finding(found, {"first_token_s": seconds, "prompt_tokens": end, "cached_tokens": cached})

    def _long_prompt_tokens(self) -> int:
        if self._max_tokens < MIN_LONG_PROMPT_TOKENS:
            raise Skipped("the context is too short")
        wanted = max(int(self._tokens_per_s * LONG_PREFILL_S), MIN_LONG_PROMPT_TOKENS)
        # Half of the context at most, which leaves room to reason.
        return min(wanted, MAX_LONG_PROMPT_TOKENS, max(self._max_tokens // 2, MIN_LONG_PROMPT_TOKENS))

    def _timed(self, reply: Reply) -> Reply:
        self._tokens_per_s = reply.prompt_tokens / reply.first_token_s
        return reply

    def _filler(self, tokens: int) -> str:
        return FILLER * (tokens // len(self._filler_ids))

    @cached_property
    def _filler_ids(self) -> list[int]:
        return list(self._deployment.post("/tokenize", prompt=FILLER, add_special_tokens=False)["tokens"])


def _first_token(reply: Reply, limit_s: float) -> Finding:
    found = f"{reply.first_token_s:.2f} s for {reply.prompt_tokens:,} tokens"
    if reply.first_token_s > limit_s:
        raise Failed(f"{found}; at most {limit_s} s", _TOO_SLOW)
    return Finding(found, {"first_token_s": reply.first_token_s, "prompt_tokens": reply.prompt_tokens})
