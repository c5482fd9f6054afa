"""Metrics of the schedulers. Every worker hears the same reports, so any one can speak for all."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.client.link import Link

_GAUGES: dict[str, tuple[str, Callable[[Link], float]]] = {
    "up": ("Whether it is connected, and not left out.", lambda link: link.state in ("ready", "draining")),
    "draining": ("Whether it is shutting down or off the list.", lambda link: link.state == "draining"),
    "running_requests": ("Requests in its engine.", lambda link: link.load.running_requests),
    "queued_requests": ("Requests waiting for its engine.", lambda link: link.load.queued_requests),
    "queued_tokens": ("Prompt tokens waiting for its engine.", lambda link: link.load.queued_tokens),
    "cache_waiting_requests": ("Requests waiting for cache room.", lambda link: link.load.held_requests or 0),
    "cache_used_tokens": ("Tokens in its engine's cache.", lambda link: link.load.stats.cache_used_tokens),
    "cache_capacity_tokens": (
        "Tokens that its cache can hold.",
        lambda link: link.load.stats.cache_capacity_tokens,
    ),
}


class SchedulerCollector(Collector):
    """Turns the schedulers' latest load reports into Prometheus samples at each scrape."""

    def __init__(self, fleets: Mapping[str, Fleet]) -> None:
        self._fleets = fleets

    def collect(self) -> Iterator[Metric]:
        # A family drops the values that it has no label for, so a lone model is no label.
        by_model = ["model"] if len(self._fleets) > 1 else []
        links = [(model, link) for model, fleet in self._fleets.items() for link in fleet.links]
        for name, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"forebay_scheduler_{name}", text, labels=["scheduler", *by_model])
            for model, link in links:
                gauge.add_metric([link.address, model], read(link))
            yield gauge

        preemptions = CounterMetricFamily(
            "forebay_scheduler_preemptions",
            "Requests that its engine set aside for memory.",
            labels=["scheduler", *by_model],
        )
        for model, link in links:
            if link.welcome:
                preemptions.add_metric([link.address, model], link.load.stats.preemptions)
        yield preemptions

        steps = CounterMetricFamily(
            "forebay_prefill_steps", "Prefill steps of all schedulers.", labels=["mode", *by_model]
        )
        for model, fleet in self._fleets.items():
            stats = fleet.engine_stats()
            steps.add_metric(["graph", model], sum(each.graph_prefill_steps for each in stats))
            steps.add_metric(["eager", model], sum(each.eager_prefill_steps for each in stats))
        yield steps
