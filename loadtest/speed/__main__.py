from pathlib import Path

import click

from loadtest.speed import chart, growth, pressure, prompts, versus

AGAINST_THE_PEER = [versus.turns, versus.cold, versus.tiny, versus.streams]
AGAINST_OURSELVES = [
    prompts.tokenizing,
    prompts.apis,
    prompts.framing,
    prompts.conversations,
    pressure.bystanders,
    pressure.overload,
    growth.growth,
]
NAMES = [part.__name__ for part in (*AGAINST_THE_PEER, *AGAINST_OURSELVES)]


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(NAMES))
@click.option("--rounds", default=32, type=click.IntRange(4, 100), help="More rounds give steadier medians.")
@click.option(
    "--chart", "chart_path", type=click.Path(path_type=Path), help="Draw the peer's rows to this file."
)
def main(parts: tuple[str, ...], rounds: int, chart_path: Path | None) -> None:
    """Measure the gateway against `sim`, on Linux. Prints medians, quartiles and the front end's CPU time."""
    for heading, group in (
        ("| Work | Forebay | vllm-rs | Speed | Target |", AGAINST_THE_PEER),
        ("| Work | Forebay | Against | Result | Target |", AGAINST_OURSELVES),
    ):
        if not (chosen := [part for part in group if not parts or part.__name__ in parts]):
            continue
        click.echo(f"\n{heading}\n|---|---|---|---|---|")
        rows = []
        for part in chosen:
            for row in part(rounds):
                click.echo(row)
                rows.append(row)
        if chart_path and group is AGAINST_THE_PEER:
            chart.draw(rows, chart_path)


if __name__ == "__main__":
    main()
