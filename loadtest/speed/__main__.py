from pathlib import Path

import click

from loadtest.speed import chart, deployed, growth, images, pressure, prompts, versus
from loadtest.speed.rows import Row

AGAINST_THE_PEER = [
    versus.turn_950k,
    versus.turn_100k,
    versus.task,
    versus.known_head,
    versus.cold_950k,
    versus.huge_message,
    versus.cold_100k,
    versus.ids,
    versus.streams,
    versus.tiny,
]
AGAINST_OURSELVES = [
    deployed.schedulers,
    deployed.workers,
    prompts.tokenizing,
    prompts.apis,
    prompts.conversations,
    images.screenshots,
    pressure.bystanders,
    pressure.overload,
    growth.growth,
]
GROUPS = {"peer": AGAINST_THE_PEER, "self": AGAINST_OURSELVES}
HEADINGS = {"peer": "| Work | Forebay | vllm-rs | Speed |", "self": "| Work | Forebay | Against | Result |"}
NAMES = [*GROUPS, *(part.__name__ for group in GROUPS.values() for part in group)]


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(NAMES))
@click.option("--rounds", default=32, type=click.IntRange(4, 100), help="More rounds give steadier medians.")
@click.option(
    "--chart", "chart_path", type=click.Path(path_type=Path), help="Draw the peer's rows to this file."
)
def main(parts: tuple[str, ...], rounds: int, chart_path: Path | None) -> None:
    """Measure the gateway against `sim`, on Linux. Prints medians, quartiles and the front end's CPU time."""
    missed: list[Row] = []
    for name, group in GROUPS.items():
        if not (chosen := [part for part in group if not parts or name in parts or part.__name__ in parts]):
            continue
        click.echo(f"\n{HEADINGS[name]}\n|---|---|---|---|")
        rows = []
        for part in chosen:
            for row in part(rounds):
                click.echo(row)
                rows.append(row)
        missed += [row for row in rows if not row.is_met]
        if chart_path and group is AGAINST_THE_PEER:
            chart.draw(rows, chart_path)
    click.echo("\nTargets missed:" if missed else "\nEvery target is met.")
    for row in missed:
        click.echo(f"- {row.against_target()}")


if __name__ == "__main__":
    main()
