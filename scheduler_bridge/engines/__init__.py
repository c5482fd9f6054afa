"""Engines turn ids into more ids. Each one's module has a `load(settings)` that returns an `Engine`."""

import importlib
import re
from importlib.util import find_spec

from scheduler_bridge.engines.attached.url import base_url
from scheduler_bridge.engines.interface import Engine
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings

# The packages that an engine imports, and how to get them.
REQUIREMENTS = {
    "builtin": (
        ("torch", "transformers", "xgrammar"),
        "install Forebay with its extra: pip install '.[builtin]'",
    ),
    "sglang": (
        ("sglang",),
        "install Forebay into SGLang's environment and run it from there, or give --engine-url",
    ),
    "vllm": (
        ("vllm",),
        "install Forebay into vLLM's environment and run it from there, or give --engine-url",
    ),
    "sim": ((), ""),
}


def check_usable(settings: SchedulerSettings) -> None:
    """What can be told of the engine's settings at once, before anything is downloaded or loaded."""
    engine = settings.engine
    if settings.engine_url:
        base_url(settings.engine_url)
        if engine not in ("sglang", "vllm"):
            raise StartupError(
                "--engine-url needs --engine sglang or --engine vllm, to say which server it is"
            )
        if settings.engine_args:
            raise StartupError(
                "--engine-url starts no engine, so it takes no arguments after `--`; remove them"
            )
        if not re.fullmatch(r"[ -~]*", settings.engine_api_key or ""):
            raise StartupError("--engine-api-key has a character that is not printable ASCII; retype it")
        return
    if settings.engine_args and engine in ("builtin", "sim"):
        raise StartupError(f"--engine {engine} takes no arguments after `--`; remove them")
    packages, remedy = REQUIREMENTS[engine]
    for package in packages:
        if find_spec(package) is None:
            raise StartupError(f"--engine {engine} needs {package}; {remedy}")


def load(settings: SchedulerSettings) -> Engine:
    """Start the chosen engine. Call it from the main thread; it may take as long as the weights do."""
    check_usable(settings)
    engine: Engine = importlib.import_module(f"{__name__}.{settings.engine}").load(settings)
    return engine
