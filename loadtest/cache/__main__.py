"""Run each workload with `--cache-admission false` and then `true`, and print both in one row."""

import asyncio
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click
import httpx

from loadtest import real_engines
from loadtest.cache import chart
from loadtest.cache.client import play
from loadtest.cache.model import small_llama
from loadtest.cache.replay import Replay
from loadtest.cache.results import HEADER, Result, row
from loadtest.cache.workloads import AGENTS_THAT_FIT, GOOD, Scale, Task, agents
from loadtest.servers import Running, serve, wait_until
from scheduler_bridge import model_files

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT_COUNTS = (2, 4, 6, 9, 12, 18, 24)
SIM = Scale(cache_tokens=196_608, prefill_tokens_per_s=98_304, step_s=0.02, reply_tokens=4, turns=30)
GPU = Scale(cache_tokens=786_432, prefill_tokens_per_s=20_000, step_s=0.1, reply_tokens=20, turns=60)
# The speed only sets the pauses. It is about that of `small_llama` on one core.
SGLANG = Scale(cache_tokens=18_432, prefill_tokens_per_s=15_000, step_s=0, reply_tokens=2, turns=20)
SGLANG_CONTEXT_TOKENS, SGLANG_STEP_TOKENS = 8192, 2048

Pair = tuple[Result, Result]


def _workloads(scale: Scale, counts: tuple[int, ...], *, with_good: bool) -> dict[str, list[Task]]:
    found = {_name(count): agents(count, scale) for count in counts}
    return found | {name: make(scale) for name, make in GOOD.items() if with_good}


def _name(count: int) -> str:
    return f"{count} agents, {count / AGENTS_THAT_FIT:.1f} times the cache"


def _play(gateway: Running, tasks: list[Task], scale: Scale) -> Result:
    result = asyncio.run(play(gateway.url, tasks, scale))
    waits_ms = re.findall(r'"cache_wait_ms":(\d+)', gateway.log())
    result.longest_held_s = max(map(int, waits_ms), default=0) / 1000
    return result


def _report(pairs: dict[str, Pair], counts: tuple[int, ...], title: str, chart_path: Path | None) -> None:
    click.echo("\n".join([title, "", HEADER, *(row(name, *pair) for name, pair in pairs.items())]))
    if chart_path:
        chart.draw({count: pairs[_name(count)] for count in counts}, title, chart_path)


counts_option = click.option(
    "--agents", "counts", multiple=True, type=click.IntRange(1, 200), help="Only these rows; repeat it."
)
chart_option = click.option("--chart", "chart_path", type=click.Path(dir_okay=False, path_type=Path))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@counts_option
@chart_option
@click.option("--jobs", default=4, type=click.IntRange(1, 32), help="Servers at once. They mostly sleep.")
def sim(counts: tuple[int, ...], chart_path: Path | None, jobs: int) -> None:
    """`forebay serve` over HTTP, with a SIMULATED engine."""
    workloads = _workloads(SIM, counts or AGENT_COUNTS, with_good=not counts)
    flags = ["--model", model_files.fetch(SMALL_MODEL).folder, "--engine", "sim"]
    flags += ["--context-length", SIM.cache_tokens, "--cache-tokens", SIM.cache_tokens]
    flags += ["--sim-prefill-tokens-per-s", SIM.prefill_tokens_per_s, "--sim-token-ms", SIM.step_s * 1000]

    def run(name: str, admits: str) -> Result:
        with serve(*flags, "--cache-admission", admits) as gateway:
            return _play(gateway, workloads[name], SIM)

    longest_first = sorted(workloads, key=lambda name: -sum(len(task.pauses_s) for task in workloads[name]))
    with ThreadPoolExecutor(jobs) as pool:
        runs = {name: [pool.submit(run, name, flag) for flag in ("false", "true")] for name in longest_first}
    pairs = {name: (runs[name][0].result(), runs[name][1].result()) for name in workloads}
    _report(pairs, counts or AGENT_COUNTS, "Forebay with a simulated engine (sim)", chart_path)


@main.command()
@counts_option
@chart_option
def replay(counts: tuple[int, ...], chart_path: Path | None) -> None:
    """No processes: the admission code in SIMULATED time, at the pace of a GPU."""
    pairs = {
        name: (Replay(GPU, admits=False).run(tasks), Replay(GPU, admits=True).run(tasks))
        for name, tasks in _workloads(GPU, counts or AGENT_COUNTS, with_good=not counts).items()
    }
    _report(pairs, counts or AGENT_COUNTS, "A simulated engine, in simulated time", chart_path)


@main.command()
@counts_option
@click.option("--model", type=click.Path(exists=True, path_type=Path), help="Default: a tiny random Llama.")
def sglang(counts: tuple[int, ...], model: Path | None) -> None:
    """The real SGLang on a CPU: its own server alone, and then Forebay attached to that same server."""
    model = model or small_llama(model_files.fetch(SMALL_MODEL), SGLANG_CONTEXT_TOKENS)
    launch = real_engines.cpu_flags("sglang", SGLANG.cache_tokens)
    with real_engines.server("sglang", model, SGLANG_CONTEXT_TOKENS, SGLANG_STEP_TOKENS, *launch) as server:
        server.wait_for_log(real_engines.READY["sglang"])
        click.echo(f"The real SGLang on a CPU, with {model.name}\n\n{HEADER}")
        for name, tasks in _workloads(SGLANG, counts or (18,), with_good=False).items():
            alone = _play(_flushed(server), tasks, SGLANG)
            with _attached(server, model, "true") as gateway:
                on = _play(gateway, tasks, SGLANG)
            click.echo(row(f"{name}, against SGLang's own server", alone, on))
            with _attached(server, model, "false") as gateway:
                click.echo(row(f"{name}, against the flag off", _play(gateway, tasks, SGLANG), on))


def _flushed(server: Running) -> Running:
    wait_until(lambda: httpx.post(f"{server.url}/flush_cache", timeout=30).is_success)
    return server


@contextmanager
def _attached(server: Running, model: Path, admits: str) -> Iterator[Running]:
    engine = ["--engine", "sglang", "--engine-url", _flushed(server).url]
    with serve("--model", model, *engine, "--cache-admission", admits) as gateway:
        yield gateway


if __name__ == "__main__":
    main()
