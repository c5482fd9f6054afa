"""The README's chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from loadtest.speed.peer import VERSION
from loadtest.speed.rows import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 0.42 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    ratios = [row.result for row in rows]
    bars = axes.barh(
        [row.work for row in rows], ratios, color=["#1f6f8b" if ratio >= 1 else "#c8803c" for ratio in ratios]
    )
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=4)
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"Forebay's speed, where vllm-rs {VERSION} is 1")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "forebay"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
