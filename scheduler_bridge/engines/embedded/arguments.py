"""Joins the arguments that an adapter needs with the user's."""

import re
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
# How a launch line may begin, as in `python3 -m sglang.launch_server` and `/opt/bin/vllm serve`.
_PROGRAM = re.compile(
    r"((\S*/)?python[\d.]* -m (sglang|vllm)\S*( serve)?|(\S*/)?(sglang|vllm) serve|serve)( |$)"
)
# Options of the engine's HTTP server for which Forebay has a setting of its own.
GATEWAY_FLAGS = {
    "host": "--host",
    "port": "--port",
    "api_key": "--api-key",
    "served_model_name": "--served-model-name",
    "chat_template": "--chat-template",
}


@dataclass(frozen=True, slots=True)
class Argument:
    flag: str  # the spelling that the engine's parser names the option after
    value: str | int | bool | None
    # needed     added, and the user may not say otherwise
    # preferred  added unless the user gives the option
    # kept       the engine's default, which the user may not change
    # overruled  the engine's default, which is put in place of the user's value, with a notice
    rule: Literal["needed", "preferred", "kept", "overruled"]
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


def engine_words(settings: SchedulerSettings, model_flag: str) -> list[str]:
    """The words after `--` as options alone. They may be a whole launch line, with its program and model."""
    words = [word for word in settings.engine_args if word.strip()]  # a pasted `\` can leave a blank
    if words and (variable := re.match(r"([A-Za-z_]\w*)=", words[0])):
        raise StartupError(f"{variable[1]}=... after `--` is a variable; set it before `forebay`")
    if program := _PROGRAM.match(" ".join(words[:4])):
        words = words[len(program[1].split()) :]
    return [model_flag, *words] if words and not words[0].startswith("-") else words


def rank_slots(settings: SchedulerSettings, flag: str, ranks: int) -> Argument:
    """Forebay's limit is for the whole engine, and this flag for each of its ranks."""
    return Argument(flag, -(-settings.max_running_requests // max(ranks, 1)), "preferred")


def slots(settings: SchedulerSettings, engine_slots: int, *, is_stated: bool) -> int:
    """How many requests the engine gets at once. The user's own limit for it outranks Forebay's default."""
    if is_stated and settings.is_default("max_running_requests"):
        return engine_slots
    return min(engine_slots, settings.max_running_requests)


def stated_options(parser: ArgumentParser, words: Sequence[str]) -> dict[str, Any]:
    """The options that `words` give, under any alias or abbreviation. This uses the parser up."""

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"{parser.prog} refuses the arguments after `--`: {one_line(message)}")

    for action in parser._actions:
        action.default, action.required = SUPPRESS, False
    parser.error = refuse  # type: ignore[method-assign]
    return vars(parser.parse_args(list(words)))


def additions(arguments: Iterable[Argument], stated: Mapping[str, Any]) -> list[str]:
    """The words to append to a command line that already gives the options in `stated`."""
    words = []
    for argument in arguments:
        if argument.option not in stated:
            if argument.rule in ("needed", "preferred"):
                words += argument.words
        elif argument.rule == "preferred" or _is_same(given := stated[argument.option], argument.value):
            continue
        elif argument.rule == "overruled":
            announce(f"{argument.flag} {given} after `--` is replaced by {argument.value}; {argument.remedy}")
            words += argument.words
        else:
            said = argument.flag if isinstance(given, bool) else f"{argument.flag} {given}"
            valued = argument.rule == "needed" and argument.value is not True
            ours = " ".join(argument.words) if valued else "Forebay"
            raise StartupError(f"{said} after `--` conflicts with {ours}; {argument.remedy}")
    return words


def _is_same(given: object, ours: object) -> bool:
    if isinstance(given, str) and isinstance(ours, str) and Path(ours).is_dir():
        return Path(given).resolve() == Path(ours).resolve()
    return given == ours


def server_notices(engine: str, options: Iterable[str]) -> list[str]:
    """For stated options that only the engine's own HTTP server reads. No value is shown: one is a key."""
    notices = []
    for option in options:
        remedy = f"; give Forebay's {GATEWAY_FLAGS[option]} before `--`" if option in GATEWAY_FLAGS else ""
        notices.append(
            f"{flag_of(option)} after `--` does nothing, since {engine}'s HTTP server does not run{remedy}"
        )
    return notices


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
    return [
        f"--engine {settings.engine} ignores {flag_of(name)}; {remedy}"
        for name, remedy in remedies.items()
        if not settings.is_default(name)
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
