"""What every request shares, and the chores that keep it current."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

from gateway.admission.keys import ApiKeys
from gateway.admission.permits import Permits
from gateway.errors import Unavailable
from gateway.http.body import Bodies
from gateway.live.requests import SHARE_S, LiveRequests
from gateway.observe.logs import RequestLog
from gateway.observe.metrics import Metrics
from gateway.served_models import ServedModels
from gateway.settings.fields import GatewaySettings
from gateway.settings.scheduler_lists import SchedulerLists
from gateway.state.folder import StateFolder
from gateway.state.responses import SWEEP_S, open_store
from gateway.tokens.shadow import Shadow
from gateway.usage.ledger import SYNC_S, Ledger
from scheduler_bridge.background import repeat, running
from scheduler_bridge.errors import StartupError

TICK_S = 0.1
KEYS_RELOAD_S = LISTS_RELOAD_S = 1.0
FIRST_LINK_PATIENCE_S = 0.5


class Services:
    """What all requests of one worker share: the models, the keys, usage, the metrics and the log."""

    def __init__(self, settings: GatewaySettings) -> None:
        if not settings.scheduler:
            raise StartupError("`scheduler` is required: the address of a running `forebay scheduler`")
        self.settings = settings
        self.keys = ApiKeys(settings.api_key, settings.api_keys_file)
        self.state = StateFolder(settings.state_dir)
        self.permits = Permits(self.state.path)
        self.ledger = Ledger(self.state)
        self.live = LiveRequests(self.state, self.ledger)
        self.responses = open_store(self.state, settings.max_stored_bytes, settings.max_stored_age_s)
        self.metrics = Metrics(has_several_models=bool(settings.config_file and settings.config_file.models))
        self.log = RequestLog()
        self.bodies = Bodies(settings.max_body_bytes, settings.client_timeout_s)
        shadow = Shadow(settings.shadow_check_rate, self.metrics.count_shadow_check)
        self.models = ServedModels(settings, shadow)
        self.metrics.watch({model.name: model.fleet for model in self.models})
        self._lists = settings.config_file and SchedulerLists(settings, settings.config_file)

        self.started_at = int(time.time())
        self.draining = False
        self.in_flight = 0  # generating requests, from their arrival

    @asynccontextmanager
    async def running(self, _app: object) -> AsyncIterator[None]:
        chores = [
            *(model.fleet.run() for model in self.models),
            repeat("updating the metrics", self._watch_loop, 0),
            repeat("reloading the key file", self._reload_keys, KEYS_RELOAD_S),
            repeat("reloading the lists of schedulers", self._reload_lists, LISTS_RELOAD_S),
            repeat("writing usage", self.ledger.sync, SYNC_S),
            repeat("sharing live requests", self.live.tick, SHARE_S),
        ]
        if self.responses:
            chores.append(repeat("deleting expired responses", self.responses.sweep, SWEEP_S))
        with self.log, closing(self.state), closing(self.permits):
            async with running(*chores):
                # A scheduler that is up already should not see this worker refuse its first requests.
                with suppress(TimeoutError):
                    async with asyncio.timeout(FIRST_LINK_PATIENCE_S):
                        for model in self.models:
                            await model.fleet.became_ready.wait()
                yield
            self.metrics.flush()
            await self.ledger.finish()
            await self.live.share()

    async def drain(self, hurry: Callable[[], bool]) -> None:
        """Refuse new work and let the rest finish. At the deadline, end it with a retryable error."""
        self.draining = True
        deadline = time.monotonic() + self.settings.drain_timeout_s
        while self.in_flight and time.monotonic() < deadline and not hurry():
            await asyncio.sleep(TICK_S)
        for generation in self.live:
            generation.fail(Unavailable("the gateway is shutting down; try again"))

    def update_gauges(self) -> None:
        self.metrics.in_flight.set(self.in_flight)
        self.metrics.body_bytes.set(self.bodies.bytes_in_flight)
        self.metrics.history_bytes.set(sum(model.preprocessor.history.used_bytes for model in self.models))

    async def _watch_loop(self) -> None:
        due = time.monotonic() + TICK_S
        await asyncio.sleep(TICK_S)
        self.metrics.loop_lag.observe(max(0.0, time.monotonic() - due))
        self.metrics.flush()
        self.update_gauges()

    async def _reload_lists(self) -> None:
        if self._lists:
            for name, addresses in (await asyncio.to_thread(self._lists.read)).items():
                self.models.named(name).fleet.set_addresses(addresses)

    async def _reload_keys(self) -> None:
        if self.settings.api_keys_file:
            await asyncio.to_thread(self.keys.reload)
            self.live.end_revoked(self.keys)
