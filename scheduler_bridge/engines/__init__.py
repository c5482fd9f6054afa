"""Engines turn ids into more ids. Each one's module has a `load(settings)` that returns an `Engine`."""

import importlib
from importlib.util import find_spec

from scheduler_bridge.engines.interface import Engine
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings

# The packages that an engine imports, and how to get them.
REQUIREMENTS = {
    "builtin": (
        ("torch", "transformers", "xgrammar"),
        "install Forebay with its extra: pip install '.[builtin]'",
    ),
    "sglang": (("sglang",), "install Forebay into SGLang's environment and run it from there"),
    "vllm": (("vllm",), "install Forebay into vLLM's environment and run it from there"),
    "sim": ((), ""),
}


def check_installed(engine: str) -> None:
    packages, remedy = REQUIREMENTS[engine]
    for package in packages:
        if find_spec(package) is None:
            raise StartupError(f"--engine {engine} needs {package}; {remedy}")


def load(settings: SchedulerSettings) -> Engine:
    """Start the chosen engine. Call it from the main thread; it may take as long as the weights do."""
    check_installed(settings.engine)
    if settings.engine_args and settings.engine in ("builtin", "sim"):
        raise StartupError(f"--engine {settings.engine} takes no arguments after `--`; remove them")
    engine: Engine = importlib.import_module(f"{__name__}.{settings.engine}").load(settings)
    return engine
