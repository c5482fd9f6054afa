"""The `forebay` command."""

import logging
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from gateway.agent_settings import AGENTS, advice
from gateway.commands import connect, usage
from gateway.launch.children import exit_on_signals
from gateway.observe.logs import configure_logging
from gateway.settings.fields import READ_BY_BOTH, GatewaySettings, StandaloneSchedulerSettings
from gateway.settings.loading import load_settings, options
from gateway.version import VERSION
from scheduler_bridge import curve
from scheduler_bridge.errors import StartupError
from scheduler_bridge.output import queue_standard_streams
from scheduler_bridge.server import process
from scheduler_bridge.settings import SchedulerSettings

logger = logging.getLogger("forebay.cli")
_DAY = click.DateTime(["%Y-%m-%d"])


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands, context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]}
)
@click.version_option(VERSION)
def main() -> None:
    """The gateway between coding agents and a self-hosted DeepSeek V4."""
    configure_logging()


def _command(settings: type[SchedulerSettings]) -> Callable[[Callable[..., None]], click.Command]:
    """A command with one flag for each setting."""
    parameters: list[click.Parameter] = [
        click.Option(["--config"], metavar="FILE", help="A TOML file whose keys are these flags.")
    ]
    for option in options(settings).values():
        text = option.description
        if not option.required and option.default not in (None, (), False):
            text += f"  [default: {option.default}]"
        if option.name == "engine_args":
            parameters.append(click.Argument([option.name], nargs=-1, metavar="[-- ENGINE ARGS]"))
        elif option.kind == "switch":
            # A bare flag means true.
            parameters.append(
                click.Option(
                    [option.flag], is_flag=False, flag_value="true", metavar="[true|false]", help=text
                )
            )
        else:
            metavar = "|".join(option.choices) or option.kind.upper().replace("LIST", "TEXT")
            parameters.append(
                click.Option([option.flag], metavar=metavar, multiple=option.kind == "list", help=text)
            )
    return main.command(params=parameters)


@_command(GatewaySettings)
def serve(**flags: object) -> None:
    """Run the gateway, and a scheduler unless --scheduler names running ones.

    Every flag is also a key in --config and a FOREBAY_* variable. Flags win, then variables.
    """
    from gateway.launch.serve import run

    settings = load_settings(GatewaySettings, flags)
    for name, option in options(SchedulerSettings).items():
        if settings.scheduler and name not in READ_BY_BOTH and flags[name]:
            logger.warning("%s has no effect beside --scheduler; give it to `forebay scheduler`", option.flag)
    queue_standard_streams()
    run(settings)


@_command(StandaloneSchedulerSettings)
def scheduler(**flags: object) -> None:
    """Run one engine for gateways to connect to.

    Every flag is also a key in --config and a FOREBAY_* variable. Flags win, then variables.
    """
    settings = load_settings(StandaloneSchedulerSettings, flags)
    queue_standard_streams()
    exit_on_signals()
    process.run(
        settings,
        settings.bind,
        on_ready=lambda info: click.echo(
            f"The scheduler is ready at {settings.bind} "
            f"(engine {info.engine}, context length {info.context_length})"
        ),
    )


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
def keygen(folder: Path) -> None:
    """Make the CURVE keys that gateways and schedulers on different hosts need."""
    curve.generate(folder)
    click.echo(
        f"Wrote keys to {folder}. Give it to both ends with --bridge-keys. A gateway needs only "
        "gateway.key_secret and scheduler.key; a scheduler only scheduler.key_secret and gateway.key."
    )


_url_option = click.option(
    "--url", metavar="URL", default=connect.DEFAULT_URL, show_default=True, help="The running gateway."
)
_key_option = click.option(
    "--api-key", metavar="KEY", default="", envvar="FOREBAY_API_KEY", show_envvar=True, help="Your key to it."
)


@main.command("connect")
@click.argument("agent", type=click.Choice(list(AGENTS), case_sensitive=False))
@_url_option
@_key_option
@click.option("--model", metavar="NAME", default="", help="One of its models, in place of the default.")
def connect_agent(agent: str, url: str, api_key: str, model: str) -> None:
    """Print the settings that point a coding agent at a running gateway. No file is changed."""
    gateway = connect.ask(url, api_key, model)
    click.echo(advice(AGENTS[agent], gateway), err=True)
    click.echo(AGENTS[agent].settings(gateway))


@main.command("check")
@_url_option
@_key_option
@click.option("--model", metavar="NAME", help="Which of its models to check.  [default: the first]")
@click.option(
    "--gsm8k",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Also report the accuracy on these questions, in GSM8K's JSON lines form.",
)
@click.option(
    "--long-prompt-tokens",
    metavar="N",
    type=click.IntRange(min=256),
    help="The length of the long prompt.  [default: about 15 s of prefill]",
)
@click.option("--json", is_flag=True, help="Print JSON in place of a table.")
def check_deployment(
    url: str, api_key: str, model: str | None, gsm8k: Path | None, long_prompt_tokens: int | None, json: bool
) -> None:
    """Test whether a running gateway is fit for agents. It exits with 1 if a check fails."""
    from gateway.commands.check import results, running

    report = running.run(url, api_key, model, gsm8k, long_prompt_tokens)
    click.echo(results.as_json(report) if json else results.as_table(report))
    if not report.passed:
        raise click.exceptions.Exit(1)


@main.command("usage")
@click.option("--url", metavar="URL", help=f"The running gateway.  [default: {connect.DEFAULT_URL}]")
@_key_option
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    envvar="FOREBAY_STATE_DIR",
    show_envvar=True,
    help="Without --url: read a gateway's folder, whether it runs or not.",
)
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", default="0001-01-01", help="The first day, in UTC.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", default="9999-12-31", help="The last day.")
@click.option("--csv", is_flag=True, help="Print CSV in place of a table.")
def show_usage(
    url: str | None, api_key: str, state_dir: Path | None, since: datetime, until: datetime, csv: bool
) -> None:
    """Print the tokens used, by day, key and model. A key that is no admin's sees only its own."""
    if state_dir and not url:
        rows = usage.from_folder(state_dir, since.date(), until.date())
    else:
        rows = usage.from_gateway(url or connect.DEFAULT_URL, api_key, since.date(), until.date())
    click.echo(usage.as_csv(rows) if csv else usage.as_table(rows), nl=False)
