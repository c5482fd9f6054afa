"""Throughput against the number of agents."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from loadtest.cache.results import Result
from loadtest.cache.workloads import AGENTS_THAT_FIT


def draw(by_agents: Mapping[int, tuple[Result, Result]], title: str, path: Path) -> None:
    """Each pair of results is without admission, and then with it."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    counts = sorted(by_agents)
    for side, label, color in ((1, "Cache admission", "#1f6f8b"), (0, "--cache-admission false", "#c8803c")):
        rates = [by_agents[count][side].turns_per_s for count in counts]
        axes.plot(counts, rates, marker="o", label=label, color=color)
    axes.axvline(AGENTS_THAT_FIT, color="#444444", linewidth=1, linestyle="--", label="The cache is full")
    axes.set(title=title, xlabel="Agents", ylabel="Turns a second", xticks=counts)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="center right")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "forebay"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
