"""All of a gateway's schedulers, behind one interface."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from scheduler_bridge import curve
from scheduler_bridge.addresses import check_address
from scheduler_bridge.capabilities import needed_capabilities, why_incapable
from scheduler_bridge.capacity import why_full
from scheduler_bridge.client.agreement import Heard, any_matches, why_left_out
from scheduler_bridge.client.errors import Lost, NotAccepted
from scheduler_bridge.client.link import Link
from scheduler_bridge.client.routing import Router
from scheduler_bridge.protocol import HEARTBEAT_S, EngineInfo, EngineStats, Ids, Output, Shape, Submit

logger = logging.getLogger("forebay.bridge")

CALL_TIMEOUT_S = 30
# At the start, a scheduler of another model must not serve just because it was the first to answer.
FIRST_ANSWERS_S = 2.0
# A prompt that kills engines can take two schedulers with it, and no more.
MAX_FAILURES = 2


class Placement(NamedTuple):
    """Which scheduler accepted a request, and under which wire id."""

    link: Link
    id: str
    context_length: int
    instance: str


@dataclass(slots=True)
class Siblings:
    """The replies to one prompt. They stay together, or a prompt that kills engines would reach them all."""

    link: Link | None = None  # where the last one was offered
    failed: set[str] = field(default_factory=set)  # the instances that have failed under any of them

    @property
    def may_move(self) -> bool:
        return len(self.failed) < MAX_FAILURES


def new_wire_id() -> str:
    return os.urandom(16).hex()


class Fleet:
    """Keeps a link to each scheduler, and offers a request to them in the router's order."""

    def __init__(
        self,
        addresses: Sequence[str],
        vocabulary: str,
        keys_folder: Path | None = None,
        shape: Shape | None = None,
    ) -> None:
        """`vocabulary` and `shape` describe the gateway's model."""
        for address in addresses:
            check_address("--scheduler", address, keys_folder)
        self.links: list[Link] = []
        self.ready: list[Link] = []
        # The info of the scheduler with the longest context, even while it is down, so that a long prompt
        # does not get a 400 during a restart.
        self.info: EngineInfo | None = None
        # How many images a prompt may have: the least that a scheduler takes, of those that take any.
        self.max_images = 0
        self.became_ready = asyncio.Event()
        self._addresses = list(dict.fromkeys(addresses))
        self._vocabulary, self._shape = vocabulary, shape or {}
        self._started_at = time.monotonic()
        self._serves_another_model = False
        self._former_stats: dict[str, EngineStats] = {}  # by instance, of the schedulers that were removed
        self._keys = curve.load(keys_folder, "gateway")
        self.router = Router(len(self._addresses))

    async def run(self) -> None:
        """Connect, and keep the links alive until cancelled."""
        self._started_at = time.monotonic()
        self._link_to_listed()
        try:
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                for link in self.links:
                    link.heartbeat()
                self._close_retired()
                self._refresh_ready()
        finally:
            self.ready = []
            for link in self.links:
                link.close()

    def set_addresses(self, addresses: Sequence[str]) -> None:
        """Change the list while `run` is running. A scheduler that leaves it finishes its streams."""
        if (listed := list(dict.fromkeys(addresses))) != self._addresses:
            logger.info("the schedulers %s replace %s", ", ".join(listed), ", ".join(self._addresses))
            self._addresses = listed
            self._link_to_listed()

    def engine_stats(self) -> list[EngineStats]:
        """Of every instance that has been heard, so that a sum over them never falls."""
        stats = dict(self._former_stats)
        for link in self.links:
            stats |= link.earlier_stats
            if link.welcome and link.load.stats != EngineStats():  # its first load has arrived
                stats[link.welcome.instance] = link.load.stats
        return list(stats.values())

    def with_room(self, owner: str, tokens: int = 1, links: list[Link] | None = None) -> list[Link]:
        """The links that would take a request, by the load last heard. Raises NotAccepted if none would."""
        refusal = None
        roomy = []
        for link in self.ready if links is None else links:
            assert link.welcome
            if full := why_full(link.welcome.limits, link.load, owner, tokens):
                refusal = full
            else:
                roomy.append(link)
        if roomy:
            return roomy
        raise NotAccepted("full", refusal) if refusal else NotAccepted("unavailable", self.why_unready())

    def why_unready(self) -> str:
        problems = {
            link.problem or link.left_out or "it is draining" for link in self.links if not link.ready
        }
        return f"no scheduler is ready for this request ({'; '.join(sorted(problems)) or 'none fits it'})"

    async def place(
        self,
        request: Submit,
        ids: Ids,
        deliver: Callable[[Output], None],
        conversation: str | None,
        suits: Callable[[Link], bool],
        siblings: Siblings,
    ) -> Placement:
        """Offer a request to each fitting scheduler in turn, under a new wire id, until one accepts.

        `Lost` ends the search, which the caller may begin again.
        """
        fitting = [
            link
            for link in self.ready
            if link.welcome and len(ids) <= link.welcome.info.max_prompt_tokens and suits(link)
        ]
        if needed_capabilities(request):
            capable = self._capable_links(request)
            fitting = [link for link in fitting if link in capable]
        links = self.with_room(request.owner, len(ids), fitting)
        refusal = None
        routes = await self.router.routes(links, request, ids, conversation)
        if siblings.link:
            routes.sort(key=lambda route: route.link is not siblings.link)
        for link, routed in routes:
            if not siblings.may_move:
                raise NotAccepted("unavailable", f"{MAX_FAILURES} schedulers have failed under this request")
            if link.welcome is None:
                continue
            siblings.link = link
            context_length, instance = link.welcome.info.context_length, link.welcome.instance
            offer = _fit(routed, context_length - len(ids))
            try:
                await link.submit(offer, ids, deliver)
            except Lost:
                siblings.failed.add(instance)
                raise
            except NotAccepted as error:
                if error.reason == "invalid":
                    raise
                # Prefer to report "full", because the caller can wait and try again.
                refusal = refusal if refusal and refusal.reason == "full" else error
            else:
                return Placement(link, offer.id, context_length, instance)
        raise refusal or NotAccepted("unavailable", self.why_unready())

    async def call(self, method: str, **arguments: Any) -> list[Any]:
        """Ask every connected scheduler, draining ones too."""
        links = [link for link in self.links if link.welcome]
        if not links:
            raise NotAccepted("unavailable", self.why_unready())
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                return await asyncio.gather(*(link.call(method, **arguments) for link in links))
        except TimeoutError:
            raise NotAccepted(
                "unavailable", f"a scheduler did not answer within {CALL_TIMEOUT_S} s"
            ) from None

    def _capable_links(self, request: Submit) -> list[Link]:
        """Those that can serve a request, up or down. If none can, it is refused here and not offered,
        because an older scheduler would ignore what it does not know."""
        problems = {link: why_incapable(request, info) for link, info in self._engines_in_use().items()}
        capable = [link for link, problem in problems.items() if problem is None]
        if self.ready and not capable:
            raise NotAccepted("invalid", str(problems[self.ready[0]]))
        return capable

    def _engines_in_use(self) -> dict[Link, EngineInfo]:
        """As last heard, so a scheduler that is down for the moment counts too."""
        in_use = (link for link in self.links if not (link.left_out or link.is_retired))
        return {link: link.last_info for link in in_use if link.last_info}

    def _link_to_listed(self) -> None:
        known = {link.address: link for link in self.links}
        listed = [
            known.pop(address)
            if address in known
            else Link(address, self._vocabulary, self._keys, self._refresh_ready)
            for address in self._addresses
        ]
        for link in listed:
            link.is_retired = False
        self.links = [*listed, *known.values()]
        self.router.follow(self.links)
        self._refresh_ready()

    def _close_retired(self) -> None:
        for link in [link for link in self.links if link.is_retired and link.is_idle]:
            logger.info("scheduler %s: it has finished this worker's requests, and is let go", link.address)
            self._former_stats |= link.earlier_stats
            if link.welcome:
                self._former_stats[link.welcome.instance] = link.load.stats
            link.close()
            self.links = [each for each in self.links if each is not link]
            self.router.follow(self.links)

    def _leave_out_other_models(self, listed: list[Link]) -> None:
        heard = [Heard(link.last_shape, link.welcome is not None) for link in listed]
        has_match = any_matches(self._shape, heard)
        is_early = not self.became_ready.is_set() and time.monotonic() < self._started_at + FIRST_ANSWERS_S
        if is_early and not has_match and not all(link.last_info for link in listed):
            for link in listed:
                link.left_out = "it runs another model, and the other schedulers have yet to answer"
            return
        for link, reason in zip(listed, why_left_out(self._shape, heard), strict=True):
            if reason and reason != link.left_out:
                logger.warning("scheduler %s: %s", link.address, reason)
            link.left_out = reason
        is_other = not has_match and any(each.is_connected for each in heard)
        if is_other and not self._serves_another_model:
            logger.warning("no scheduler runs the gateway's --model, so those of another model serve")
        self._serves_another_model = is_other

    def _refresh_ready(self) -> None:
        listed, removed = self.links[: len(self._addresses)], self.links[len(self._addresses) :]
        self._leave_out_other_models(listed)
        is_replaced = any(link.ready for link in listed)
        for link in removed:  # it stands in until then, so that one change can swap them all
            link.is_retired = is_replaced or not link.ready
        self.ready = [link for link in self.links if link.ready]
        if self.ready:
            infos = self._engines_in_use().values()
            self.info = max(infos, key=lambda info: info.max_prompt_tokens)
            self.max_images = min((info.images.max_images for info in infos if info.images), default=0)
            self.became_ready.set()


def _fit(request: Submit, room: int) -> Submit:
    sampling = request.sampling
    if sampling.max_tokens > room:
        sampling = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
    return replace(request, id=new_wire_id(), sampling=sampling)
