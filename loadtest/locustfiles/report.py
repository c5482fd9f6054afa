"""The report of a locust run: in the terminal, as a chart, and as a tab on locust's page."""

import io
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import flask
from locust import events
from locust.env import Environment
from locust.runners import WorkerRunner
from matplotlib.figure import Figure

from loadtest.locustfiles.tally import RESULTS, Step, Tally

BAR_CHARS = 30
KEPT_UP, TOO_SLOW = "#1f6f8b", "#c8803c"
# A tab of locust's page can hold only a table. This puts the chart above ours, anew whenever the rows change.
SHOW_CHART = b"""<script>
const chart = Object.assign(new Image(), { alt: "", style: "display: block; margin: auto; max-width: 100%" });
setInterval(() => {
  const table = location.search.includes("tab=forebay") && document.querySelector("table");
  const isRamp = table && Number(table.rows[1]?.cells[0].textContent);
  if (!isRamp) return chart.remove();
  const address = `forebay.svg?for=${encodeURIComponent(table.tBodies[0].textContent)}`;
  if (chart.getAttribute("src") !== address) chart.src = address;
  if (!chart.isConnected) table.before(chart);
}, 500);
</script>"""


def seconds(time_s: float) -> str:
    if math.isinf(time_s):
        return "never"
    return f"{1000 * time_s:.0f} ms" if time_s < 1 else f"{time_s:.1f} s"


def figures(tally: Tally, percentile: float) -> dict[str, str]:
    return {
        "Replies": f"{tally.replies:,}",
        "Failures": f"{tally.failures:,}",
        "First token, median": seconds(tally.first_token_percentile_s(50)),
        f"First token, {percentile:g}%": seconds(tally.first_token_percentile_s(percentile)),
        "Cache hits": f"{tally.cache_hits:.0%}",
        "Prompt tokens/s": f"{tally.per_second(tally.prompt_tokens):,.0f}",
        "Output tokens/s": f"{tally.per_second(tally.output_tokens):,.0f}",
    }


def rows(percentile: float) -> list[dict[str, str]]:
    """One for each step of a ramp, or else one for the whole run."""
    if not RESULTS.steps:
        return [figures(RESULTS.tally, percentile)]
    return [{"Agents": str(step.agents), **figures(step.tally, percentile)} for step in _by_agents()]


def text(options: Any) -> str:
    table = rows(options.percentile)
    lines = ["  ".join(table[0])]
    lines += ["  ".join(value.rjust(len(title)) for title, value in row.items()) for row in table]
    if RESULTS.steps:
        target_s = options.first_token_s
        lines += ["", f"First token, {options.percentile:g}%. The line is at {seconds(target_s)}."]
        for step in _by_agents():
            time_s = step.tally.first_token_percentile_s(options.percentile)
            bar = ("#" * round(BAR_CHARS * min(time_s / target_s, 2))).ljust(2 * BAR_CHARS)
            lines.append(f"{step.agents:>6}  {bar[:BAR_CHARS]}|{bar[BAR_CHARS:]} {seconds(time_s)}")
    return "\n".join([*lines, "", RESULTS.verdict]).rstrip()


def chart(options: Any) -> Figure:
    steps, percentile = _by_agents(), options.percentile
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    waits, hits = figure.subplots(1, 2)
    agents = [str(step.agents) for step in steps]
    colours = [KEPT_UP if step.kept_up else TOO_SLOW for step in steps]
    times_s = [step.tally.first_token_percentile_s(percentile) for step in steps]
    bars = waits.bar(agents, [min(time_s, 3 * options.first_token_s) for time_s in times_s], color=colours)
    waits.bar_label(bars, [seconds(time_s) for time_s in times_s], fontsize=8)
    waits.axhline(options.first_token_s, color="#444444", linewidth=1, linestyle="--")
    waits.set(xlabel="Agents", ylabel=f"Seconds to the first token, {percentile:g}%")
    hits.bar(agents, [100 * step.tally.cache_hits for step in steps], color=colours)
    hits.set(xlabel="Agents", ylabel="Prompt tokens from the cache, %", ylim=(0, 100))
    for axes in (waits, hits):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(RESULTS.verdict, wrap=True)
    return figure


def _by_agents() -> list[Step]:
    return sorted(RESULTS.steps, key=lambda step: step.agents)


def _add_options(parser: Any) -> None:
    parser.add_argument(
        "--percentile",
        type=float,
        default=95.0,
        help="Of the time to the first token, in the report",
        include_in_web_ui=False,  # the titles of the page's table are set once
    )


def _check_options(environment: Any, **_: Any) -> None:
    if not 0 < environment.parsed_options.percentile <= 100:
        sys.exit("--percentile must be above 0, and at most 100")


def _add_tab(environment: Environment, web_ui: Any = None, **_: Any) -> None:
    """Locust's page shows a table for each entry of `extended_stats` in its poll."""
    if web_ui is None:
        return
    options: Any = environment.parsed_options
    titles = ["Agents", *figures(Tally(), options.percentile)]
    keys = [f"column{number}" for number in range(len(titles))]
    structure = [{"key": key, "title": title} for key, title in zip(keys, titles, strict=True)]
    web_ui.template_args |= {
        "extended_tabs": [{"key": "forebay", "title": "Forebay"}],
        "extended_tables": [{"key": "forebay", "structure": structure}],
    }

    def add_report(response: flask.Response) -> flask.Response:
        if flask.request.path == "/":
            response.set_data(response.get_data() + SHOW_CHART)
        elif flask.request.path == "/stats/requests" and response.json:
            table = [["all", *row.values()][-len(keys) :] for row in rows(options.percentile)]
            report = [{"key": "forebay", "data": [dict(zip(keys, row, strict=True)) for row in table]}]
            response.set_data(flask.json.dumps(response.json | {"extended_stats": report}))
        return response

    def draw() -> flask.Response:
        if not RESULTS.steps:
            flask.abort(404)
        chart(options).savefig(picture := io.BytesIO(), format="svg")
        return flask.Response(picture.getvalue(), mimetype="image/svg+xml")

    web_ui.app.after_request(add_report)
    web_ui.app.add_url_rule("/forebay.svg", view_func=web_ui.auth_required_if_enabled(draw))


def _begin(**_: Any) -> None:
    RESULTS.tally, RESULTS.steps, RESULTS.verdict = Tally(), [], ""


def _end(**_: Any) -> None:
    RESULTS.tally.ended = time.monotonic()


def _send_to_master(data: dict[str, Any], **_: Any) -> None:
    data["forebay"], RESULTS.tally = asdict(RESULTS.tally), Tally()


def _take_from_worker(data: dict[str, Any], **_: Any) -> None:
    RESULTS.tally.add(Tally(**data["forebay"]))


def _print(environment: Environment, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options: Any = environment.parsed_options
    if not any(tally.replies for tally in (RESULTS.tally, *(step.tally for step in RESULTS.steps))):
        environment.process_exit_code = 1
        print("No request was answered, so this run has measured nothing.")
        return
    print(f"\n{text(options)}\n")
    if environment.runner and environment.runner.cpu_warning_emitted:
        print("Locust itself was short of CPU, so these times are too long.\n")
    if RESULTS.steps:
        # A ramp overloads the server on purpose, so failed requests alone do not fail it.
        environment.process_exit_code = int(not any(step.kept_up for step in RESULTS.steps))
        if options.chart:
            chart(options).savefig(Path(options.chart))


_hooks: Any = events
_hooks.init_command_line_parser.add_listener(_add_options)
_hooks.init.add_listener(_check_options)
_hooks.init.add_listener(_add_tab)
_hooks.test_start.add_listener(_begin)
_hooks.test_stop.add_listener(_end)
_hooks.report_to_master.add_listener(_send_to_master)
_hooks.worker_report.add_listener(_take_from_worker)
_hooks.quitting.add_listener(_print)
