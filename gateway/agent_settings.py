"""The settings that point each coding agent at a gateway, for `forebay connect` and the status page."""

import json
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple

# Without a key of ours, an agent would ask its user to log in, or send us the key of its vendor.
NO_KEY = "none"
# Claude Code and opencode set up to 33,000 tokens aside, and an agent's first prompt takes thousands more.
MIN_USEFUL_CONTEXT = 65_536
OPENCODE_MAX_OUTPUT = 32_000


class Gateway(NamedTuple):
    url: str  # without /v1
    key: str
    model: str
    context_length: int


def _claude(gateway: Gateway) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": gateway.url,
        "ANTHROPIC_AUTH_TOKEN": gateway.key,
        "ANTHROPIC_MODEL": gateway.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(gateway.context_length),
    }
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def _toml(text: str) -> str:
    """JSON's escapes are TOML's too, but TOML has no surrogate pairs and no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _codex(gateway: Gateway) -> str:
    # With dotted keys and no table header, the lines cannot capture the settings that follow them.
    return f"""\
model = {_toml(gateway.model)}
model_context_window = {gateway.context_length}
model_provider = "forebay"
model_providers.forebay.name = "Forebay"
model_providers.forebay.base_url = {_toml(f"{gateway.url}/v1")}
model_providers.forebay.wire_api = "responses"
model_providers.forebay.experimental_bearer_token = {_toml(gateway.key)}"""


def _opencode(gateway: Gateway) -> str:
    # opencode compacts once less than `output` is left.
    output = min(OPENCODE_MAX_OUTPUT, gateway.context_length // 4)
    model = {"reasoning": True, "limit": {"context": gateway.context_length, "output": output}}
    provider = {
        "name": "Forebay",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{gateway.url}/v1", "apiKey": gateway.key},
        "models": {gateway.model: model},
    }
    text = json.dumps({"model": f"forebay/{gateway.model}", "provider": {"forebay": provider}}, indent=2)
    # Before it parses the file, opencode replaces these with a variable's value or a file's text.
    return re.sub(r"\{(?=env:|file:)", r"\\u007b", text)


class Agent(NamedTuple):
    settings: Callable[[Gateway], str]
    where: str


AGENTS = {
    "claude": Agent(
        _claude, "Run these lines in the shell that starts `claude`, or add them to its profile."
    ),
    "codex": Agent(_codex, "Put these lines at the top of ~/.codex/config.toml, in place of any that match."),
    "opencode": Agent(
        _opencode, "Save this as ~/.config/opencode/opencode.json, or merge it into that file."
    ),
}


def advice(agent: Agent, gateway: Gateway) -> str:
    if gateway.context_length >= MIN_USEFUL_CONTEXT:
        return agent.where
    return (
        f"{agent.where}\nWarning: the context is {gateway.context_length} tokens. "
        f"Below {MIN_USEFUL_CONTEXT}, an agent may compact at every turn or fail to start."
    )
