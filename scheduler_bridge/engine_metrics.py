"""The Prometheus metrics of an embedded engine: read in the scheduler's process, and shown by gateways."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from prometheus_client import REGISTRY
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

PREFIXES = ("sglang:", "vllm:")


class Family(NamedTuple):
    """One metric, as it crosses the bridge."""

    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]  # name, labels and value


def of_subprocesses(kind: str = "*") -> list[Metric]:
    """What the engine's processes have written to their shared folder. `kind` is as in "counter"."""
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    files = [str(path) for path in Path(folder).glob(f"{kind}_*.db")] if folder else []
    return list(MultiProcessCollector.merge(files))  # type: ignore[no-untyped-call]


def collect() -> list[Family]:
    """It reads files, so call it off the loop."""
    # A metric of this process may be in both, and the folder has the sum over all processes.
    metrics = {metric.name: metric for metric in (*REGISTRY.collect(), *of_subprocesses())}
    return [
        Family(
            metric.name,
            metric.documentation,
            metric.type,
            [
                (each.name, each.labels, each.value)
                for each in metric.samples
                if not each.name.endswith("_created")
            ],
        )
        for metric in metrics.values()
        if metric.name.startswith(PREFIXES)
    ]


def from_page(page: bytes, names: Collection[str]) -> Iterable[Metric]:
    """The samples with these names on a server's /metrics page. The parser is too slow for all of it."""
    starts = tuple(name.encode() + after for name in names for after in (b"{", b" "))
    lines = b"\n".join(line for line in page.splitlines() if line.startswith(starts))
    return text_string_to_metric_families(lines.decode())
