"""Joins the arguments that an adapter needs with the user's."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.settings import SchedulerSettings

MAX_REASON_CHARS = 300


@dataclass(frozen=True, slots=True)
class Argument:
    flag: str  # the spelling that the engine's parser names the option after
    value: str | int | bool | None
    # needed     added, and the user may not say otherwise
    # preferred  added unless the user gives the option
    # kept       the engine's default, which the user may not change
    rule: Literal["needed", "preferred", "kept"]
    remedy: str = ""

    @property
    def option(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    @property
    def words(self) -> list[str]:
        return [self.flag] if self.value is True else [self.flag, str(self.value)]


def forwarded(settings: SchedulerSettings, flags: Mapping[str, str]) -> list[Argument]:
    """Those of Forebay's settings that are set, each under the engine's flag for it."""
    values = {name: getattr(settings, name) for name in flags}
    if (folder := Path(settings.model).expanduser()).is_dir():
        values["model"] = str(folder)
    if settings.dtype == "auto":
        values["dtype"] = None
    return [
        Argument(flags[name], value, "needed", f"set Forebay's {flag_of(name)} instead")
        for name, value in values.items()
        if value is not None
    ]


def stated_options(parser: ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    """The options that `words` give, under any alias or abbreviation. This uses the parser up."""

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"{parser.prog} refuses the arguments after `--`: {one_line(message)}")

    for action in parser._actions:
        action.default, action.required = SUPPRESS, False
    parser.error = refuse  # type: ignore[method-assign]
    return vars(parser.parse_args(list(words)))


def additions(arguments: Iterable[Argument], stated: Mapping[str, Any]) -> list[str]:
    """The words to add to a command line that already gives the options in `stated`."""
    words = []
    for argument in arguments:
        if argument.option not in stated:
            if argument.rule != "kept":
                words += argument.words
        elif argument.rule != "preferred" and (given := stated[argument.option]) != argument.value:
            said = argument.flag if isinstance(given, bool) else f"{argument.flag} {given}"
            valued = argument.rule == "needed" and argument.value is not True
            ours = " ".join(argument.words) if valued else "Forebay"
            raise StartupError(f"{said} after `--` conflicts with {ours}; {argument.remedy}")
    return words


def reasoning_family(files: ModelFiles) -> Literal["v41", "v4", "r1"] | None:
    """Which of DeepSeek's reasoning parsers fits the model; both engines have all three."""
    if not {"<think>", "</think>"} <= files.added_tokens.keys():
        return None
    if files.config.get("model_type") == "deepseek_v41":
        return "v41"
    # V3.2 has V4's markers. The engines' own V3 parsers cannot enforce a budget cleanly: SGLang's
    # bans pieces of ordinary text while the model thinks, and vLLM's names no end token.
    return "v4" if "｜DSML｜" in files.added_tokens else "r1"


def ignored(settings: SchedulerSettings, remedies: Mapping[str, str]) -> list[str]:
    """A notice for each of these settings that the user has changed."""
    defaults = SchedulerSettings(model=settings.model)
    return [
        f"--engine {settings.engine} ignores {flag_of(name)}; {remedy}"
        for name, remedy in remedies.items()
        if getattr(settings, name) != getattr(defaults, name)
    ]


def announce(*lines: str) -> None:
    for line in lines:
        print(f"forebay: {line}", file=sys.stderr, flush=True)


@contextmanager
def starting(engine: str) -> Iterator[None]:
    """Engines refuse a launch with exceptions of any type."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{engine} did not start: {one_line(str(error) or repr(error))}") from error


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def one_line(text: str) -> str:
    """An engine's message may quote a whole schema or prompt."""
    return " ".join(text[:MAX_REASON_CHARS].split())
