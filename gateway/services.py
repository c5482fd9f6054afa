"""What every request shares, and the chores that keep it current."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import anyio

from gateway.admission.keys import ApiKeys
from gateway.admission.sampling import model_defaults
from gateway.conversation.request import LEVELS
from gateway.conversation.turns import Defaults
from gateway.errors import Unavailable
from gateway.generation.policy import TurnPolicy
from gateway.history.compiler import Compiler
from gateway.history.memory import HistoryCache
from gateway.http.body import Bodies
from gateway.observe.logs import RequestLog
from gateway.observe.metrics import Metrics
from gateway.prompt.template import load_template
from gateway.reply.vocabulary import Vocabulary
from gateway.settings.fields import GatewaySettings
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow
from scheduler_bridge import model_files
from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.errors import StartupError

if TYPE_CHECKING:
    from gateway.generation.generation import Generation

TICK_S = 0.1
KEYS_RELOAD_S = 1.0
FIRST_LINK_PATIENCE_S = 0.5


class Services:
    def __init__(self, settings: GatewaySettings) -> None:
        if not settings.scheduler:
            raise StartupError("`scheduler` is required: the address of a running `forebay scheduler`")
        self.settings = settings
        self.keys = ApiKeys(settings.api_key, settings.api_keys_file)
        self.files = files = model_files.fetch(settings.model, settings.revision)
        self.model_name = settings.served_model_name or settings.model
        self.template = load_template(
            files, settings.dialect, settings.chat_template, settings.tool_call_parser
        )
        self.sampling_defaults = model_defaults(files.generation_config, settings.max_output_tokens)
        self.fleet = Fleet(settings.scheduler, files.vocabulary_hash, settings.bridge_keys)
        self.metrics = Metrics(self.fleet)
        self.log = RequestLog()
        self.bodies = Bodies(settings.max_body_bytes, settings.client_timeout_s)

        shadow = Shadow(settings.shadow_check_rate, self.metrics.count_shadow_check)
        self.encoder = Encoder(files, backend=settings.tokenizer_backend, shadow=shadow)
        self.vocabulary = Vocabulary(self.encoder.reference, self.template.calls.markers)
        thinking = (
            self.template.default_thinking if settings.default_thinking is None else settings.default_thinking
        )
        defaults = Defaults(thinking, LEVELS[settings.default_reasoning_effort])
        self.turn_policy = TurnPolicy(settings, files, self.encoder.reference)
        self.memory = HistoryCache(settings.max_history_bytes)
        self.compiler = Compiler(self.template, defaults, self.encoder, self.memory, shadow)

        self.started_at = int(time.time())
        self.draining = False
        self.in_flight = 0  # generating requests, from their arrival
        self.generations: set[Generation] = set()

    @property
    def context_length(self) -> int:
        held = self.fleet.info.context_length if self.fleet.info else self.files.context_length
        return min(held, self.settings.context_length or held)

    @property
    def max_prompt_tokens(self) -> int:
        limit = self.context_length - 1
        return min(limit, self.fleet.info.max_prompt_tokens) if self.fleet.info else limit

    @property
    def max_counted_tokens(self) -> int:
        """For routes that generate nothing: an agent may ask how far past the context it is."""
        return max(2 * self.context_length, 2**21)

    @property
    def vocab_size(self) -> int:
        return self.fleet.info.vocab_size if self.fleet.info else self.files.vocab_size

    @asynccontextmanager
    async def running(self, _app: object) -> AsyncIterator[None]:
        with self.log:
            async with anyio.create_task_group() as chores:
                for chore in (self.fleet.run, self._watch_loop, self._watch_keys):
                    chores.start_soon(chore)
                # A scheduler that is up already should not see this worker refuse its first requests.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.fleet.became_ready.wait(), FIRST_LINK_PATIENCE_S)
                yield
                chores.cancel_scope.cancel()
            self.metrics.flush()

    async def drain(self, hurry: Callable[[], bool]) -> None:
        """Refuse new work and let the rest finish. At the deadline, end it with a retryable error."""
        self.draining = True
        deadline = time.monotonic() + self.settings.drain_timeout_s
        while self.in_flight and time.monotonic() < deadline and not hurry():
            await asyncio.sleep(TICK_S)
        for generation in self.generations:
            generation.fail(Unavailable("the gateway is shutting down; try again"))

    def update_gauges(self) -> None:
        self.metrics.in_flight.set(self.in_flight)
        self.metrics.body_bytes.set(self.bodies.bytes_in_flight)
        self.metrics.history_bytes.set(self.memory.used_bytes)

    async def _watch_loop(self) -> None:
        while True:
            due = time.monotonic() + TICK_S
            await asyncio.sleep(TICK_S)
            self.metrics.loop_lag.observe(max(0.0, time.monotonic() - due))
            self.metrics.flush()
            self.update_gauges()

    async def _watch_keys(self) -> None:
        while self.settings.api_keys_file:
            await asyncio.sleep(KEYS_RELOAD_S)
            await anyio.to_thread.run_sync(self.keys.reload)
