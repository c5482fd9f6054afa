"""Settings from flags, FOREBAY_* variables and a TOML file, in that order of precedence."""

import difflib
import logging
import math
import os
import re
import shlex
import tomllib
import unicodedata
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import inspect

from gateway.errors import excerpt
from gateway.settings.fields import (
    OF_ONE_MODEL,
    ConfigFile,
    GatewaySettings,
    ModelTable,
    StandaloneSchedulerSettings,
)
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings

logger = logging.getLogger("forebay.config")
S = TypeVar("S", bound=SchedulerSettings)
Sourced = dict[str, tuple[Any, str]]  # by name: a value as it was given, and its source for messages

# As SGLang reads them.
_MULTIPLES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


class Option(NamedTuple):
    name: str
    kind: Literal["switch", "integer", "number", "choice", "list", "path", "text"]
    choices: tuple[Any, ...]
    default: Any
    required: bool
    description: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


_ALIASES = Option("aliases", "list", (), (), False, "Other names of a model.")
_KINDS: dict[type, Any] = {
    inspect.BoolType: "switch",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.LiteralType: "choice",
    inspect.VarTupleType: "list",
    inspect.CustomType: "path",
    inspect.StrType: "text",
}


def options(settings: type[SchedulerSettings]) -> dict[str, Option]:
    struct = inspect.type_info(settings)
    assert isinstance(struct, inspect.StructType)
    found, hints = {}, get_type_hints(settings)
    for field in struct.fields:
        if field.name == "config_file":
            continue
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        inner = field.type.type
        inner = inner.types[0] if isinstance(inner, inspect.UnionType) else inner
        description = field.type.extra_json_schema["description"]
        # `inspect` sorts a Literal's values; people expect them as declared.
        is_choice = isinstance(inner, inspect.LiteralType)
        choices = get_args(hints[field.name]) if is_choice else ()
        found[field.name] = Option(
            field.name, _KINDS[type(inner)], choices, field.default, field.required, description
        )
    return found


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8; save it in that encoding") from error
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}{_lookalike(text, str(error))}") from error
    except ValueError as error:
        raise StartupError(f"{path} has a number with too many digits; quote it if it is text") from error
    except RecursionError as error:
        raise StartupError(f"{path} has brackets nested too deeply") from error


def _lookalike(text: str, error: str) -> str:
    """Pasted text brings curly quotes and no-break spaces, which look right in an editor."""
    if place := re.search(r"at line (\d+), column (\d+)", error):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f"; that is a {unicodedata.name(found, ascii(found))}, so retype or quote it"
    return ""


def tidy_keys(table: Mapping[str, Any], known: Collection[str], where: object) -> dict[str, Any]:
    """Keys may be typed in any letter case and with dashes. An unknown one names its nearest match."""
    tidy = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_").lstrip("_")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise StartupError(f"{where}: unknown key {key!r}; the nearest is {nearest!r}")
        if name in tidy:
            raise StartupError(f"{where}: {name} is given twice; keep one")
        tidy[name] = value
    return tidy


def load_settings(settings: type[S], given: Mapping[str, object]) -> S:
    """`given` holds the flags, None where one was left out, and may name a file under `config`."""
    own = options(settings)
    given = tidy_keys(given, [*own, "config"], "settings")
    config = given.get("config") or os.environ.get("FOREBAY_CONFIG")
    path = Path(str(config)).expanduser() if config else None
    in_file, tables = read_config(path) if path else ({}, {})
    values = dict(in_file)
    _warn_of_misspelled_variables([*_all_options(), "config"])
    for name, option in own.items():
        if value := os.environ.get(variable := f"FOREBAY_{name.upper()}", "").strip():
            values[name] = value, variable
        if given.get(name) not in (None, ()):
            values[name] = given[name], option.flag
        if option.required and name not in values:
            raise StartupError(f"{option.flag} is required. {option.description}")

    converted = convert(settings, {name: values[name] for name in own if name in values})
    if path and issubclass(settings, GatewaySettings):
        models = tuple(read_model_table(path, name, table) for name, table in tables.items())
        default_model = str(in_file["model"][0]).strip() if "model" in in_file else None
        lists_schedulers = bool(converted.get("scheduler")) and values["scheduler"] is in_file.get(
            "scheduler"
        )
        converted["config_file"] = ConfigFile(path, models, default_model, lists_schedulers)
    return settings(**converted)


def read_config(path: Path) -> tuple[Sourced, dict[str, Any]]:
    """The keys at the top of a config file, and its `[models.NAME]` tables as they stand."""
    top = read_toml(path)
    for key, value in top.items():
        if isinstance(value, dict) and key.lower() != "models":
            raise StartupError(
                f"{path}: [{key}]: this file has no sections but [models.NAME]; put each key at the top"
            )
    tables: dict[str, Any] = {}
    for group in [top.pop(key) for key in list(top) if key.lower() == "models"]:  # in each letter case
        if not (isinstance(group, dict) and all(isinstance(table, dict) for table in group.values())):
            raise StartupError(f"{path}: models: write a table for each, as in [models.small]")
        if twice := tables.keys() & group.keys():
            raise StartupError(f"{path}: [models.{min(twice)}] is given twice; keep one")
        tables |= group
    top = tidy_keys(top, [*_all_options(), "models"], path)
    return _sourced(top, path.parent, str(path)), tables


def read_model_table(path: Path, name: str, table: dict[str, Any]) -> ModelTable:
    where = f"{path}: [models.{name}]"
    if not (name.strip() == name != "" and name.isprintable()):
        raise StartupError(f"{path}: [models.{name!r}]: a name is printable, with no space at either end")
    for key, value in table.items():
        if isinstance(value, dict):
            raise StartupError(f'{where}: quote a name that has a dot, as in [models."{name}.{key}"]')
        if (tidy := key.lower().replace("-", "_")) in _all_options() and tidy not in OF_ONE_MODEL:
            raise StartupError(f"{where}: {key} is not a setting of one model; move it above the first table")
    table = tidy_keys(table, [*OF_ONE_MODEL, "aliases"], where)
    aliases = _convert(_ALIASES, tuple[str, ...], table.pop("aliases", ()), f"{where}: aliases")
    values = convert(GatewaySettings, _sourced(table, path.parent, where))
    for required in ("model", "scheduler"):
        if not values.get(required):
            raise StartupError(f"{where}: {required} is required")
    return ModelTable(name, tuple(alias.strip() for alias in aliases), values)


def convert(settings: type[SchedulerSettings], values: Sourced) -> dict[str, Any]:
    types = {field.name: field.type for field in msgspec.structs.fields(settings)}
    return {name: _convert(_all_options()[name], types[name], *value) for name, value in values.items()}


@cache
def _all_options() -> dict[str, Option]:
    """One file can describe a whole deployment, so each command passes over the other's keys."""
    return options(GatewaySettings) | options(StandaloneSchedulerSettings)


def _sourced(table: Mapping[str, Any], folder: Path, where: str) -> Sourced:
    """A table's values, with relative paths starting from the file's folder."""
    values: Sourced = {}
    for name, value in table.items():
        is_path = _all_options()[name].kind == "path" or (name == "model" and str(value).startswith("."))
        if is_path and isinstance(value, str):
            value = folder / Path(value).expanduser()
        values[name] = value, f"{where}: {name}"
    return values


def _warn_of_misspelled_variables(names: Collection[str]) -> None:
    """Not an error: other programs, Kubernetes among them, also set variables with this prefix."""
    known = [name.upper() for name in names]
    for variable in os.environ:
        prefix, _, name = variable.upper().partition("_")
        is_stray = prefix == "FOREBAY" and not (name in known and variable.isupper())
        if is_stray and (nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.8)):
            logger.warning("%s is not a setting; the nearest is FOREBAY_%s", variable, nearest[0])


def _convert(option: Option, annotation: Any, value: object, source: str) -> Any:
    try:
        converted = msgspec.convert(
            _read(option, value), annotation, strict=False, dec_hook=lambda _, path: Path(path).expanduser()
        )
        if isinstance(converted, float) and not math.isfinite(converted):
            raise ValueError("Expected a finite number")
    except (msgspec.ValidationError, ValueError) as error:
        problem = f"Choose one of {', '.join(option.choices)}" if option.choices else error
        shown = "" if option.name.endswith("api_key") else f" is {excerpt(value)}"
        raise StartupError(f"{source}{shown}: {problem}") from None
    return converted


def with_multiple(text: str) -> int | str:
    """The number that text such as `64Mi` stands for. Other text is returned as it is."""
    scaled = re.fullmatch(r"(\d+)(k|M|G|Ki|Mi|Gi)", text)
    return int(scaled[1]) * _MULTIPLES[scaled[2]] if scaled else text


def _read(option: Option, value: object) -> object:
    """Text as people type it."""
    if isinstance(value, Path) and option.kind == "text":
        return str(value)
    if not isinstance(value, str):
        return value
    value = value.strip()
    if option.kind == "list":
        return shlex.split(value if option.name == "engine_args" else value.replace(",", " "))
    if option.kind == "integer":
        return with_multiple(value)
    if option.kind == "switch":
        return {"on": True, "yes": True, "off": False, "no": False}.get(value.lower(), value)
    return value.lower() if option.kind == "choice" else value
