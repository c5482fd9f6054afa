"""The engines' versions that the adapters have been run with."""

import re

TESTED = {"SGLang": "1.0.1", "vLLM": "0.32.0"}


def release(version: str) -> tuple[int, ...]:
    """(0, 32, 0) for "0.32.0+cpu" or "0.32.0rc1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def version_warnings(engine: str, version: str) -> list[str]:
    if version.partition("+")[0] == TESTED[engine]:
        return []
    return [
        f"warning: {engine} {version} is untested; Forebay was tested with {TESTED[engine]}. "
        "Run `forebay check` against this deployment"
    ]
