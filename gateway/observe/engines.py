"""The metrics of embedded engines, fetched from their schedulers for each scrape."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gateway.threads import in_thread
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.link import Link
from scheduler_bridge.engine_metrics import Family

ANSWER_TIMEOUT_S = 2.0


async def engine_exposition(links: Iterable[Link]) -> bytes:
    """A scheduler that does not answer in time is left out, so that it cannot fail the whole scrape."""
    answers: dict[str, Any] = {}

    async def ask(link: Link) -> None:
        with suppress(NotAccepted, TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                answers[link.address] = await link.call("engine_metrics")

    able = [link for link in links if link.welcome and "engine_metrics" in link.welcome.info.capabilities]
    await asyncio.gather(*map(ask, able))
    return await in_thread(partial(generate_latest, _Merged(answers))) if answers else b""


class _Merged(Collector):
    """Each metric once, with the samples of all schedulers under the label `scheduler`."""

    def __init__(self, answers: Mapping[str, Any]) -> None:
        self._answers = answers

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for address, answer in self._answers.items():
            for family in msgspec.convert(answer, list[Family]):
                metric = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for name, labels, value in family.samples:
                    metric.add_sample(name, labels | {"scheduler": address}, value)
        return iter(merged.values())
