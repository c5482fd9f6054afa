"""The settings that point each coding agent at a gateway, for `forebay connect` and the status page."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

# Without a key of ours, an agent would ask its user to log in, or send us the key of its vendor.
NO_KEY = "none"
# Claude Code and opencode set up to 33,000 tokens aside, and an agent's first prompt takes thousands more.
MIN_USEFUL_CONTEXT = 65_536
OPENCODE_MAX_OUTPUT = 32_000
CLAUDE_FAMILIES = ("fable", "opus", "sonnet", "haiku")
# Its own limit is ten minutes without a token, which a queue and a long prefill can pass.
CLAUDE_IDLE_LIMIT_MS = 30 * 60_000
CODEX_MAX_CONTEXT = 272_000  # for a model that is in no catalog


class Listed(NamedTuple):
    """One of a gateway's models."""

    name: str
    context_length: int
    aliases: Sequence[str] = ()
    modalities: Sequence[str] = ()  # of its input


class Gateway(NamedTuple):
    url: str  # without /v1
    key: str
    model: str
    context_length: int
    other_aliases: tuple[str, ...] = ()  # the patterns of names that go to its other models
    side_model: Listed | None = None  # another model, for titles and summaries
    reads_images: bool = False


def gateway_for(url: str, key: str, chosen: Listed, models: Sequence[Listed]) -> Gateway:
    """The model that answers for Haiku takes the side tasks."""
    others = [model for model in models if model is not chosen]
    aliases = tuple(alias for other in others for alias in other.aliases)
    side_model = next((other for other in others if _has_family(other.aliases, "haiku")), None)
    return Gateway(
        url, key, chosen.name, chosen.context_length, aliases, side_model, "image" in chosen.modalities
    )


def _has_family(aliases: Sequence[str], family: str) -> bool:
    return any(fnmatchcase(f"claude-{family}-5-5", alias.casefold()) for alias in aliases)


def _claude(gateway: Gateway) -> str:
    # Under one of Anthropic's names, Claude Code assumes that model's context. So a family keeps its name
    # only where the operator sends that name to another model.
    families = [family for family in CLAUDE_FAMILIES if not _has_family(gateway.other_aliases, family)]
    variables = {
        "ANTHROPIC_BASE_URL": gateway.url,
        "ANTHROPIC_AUTH_TOKEN": gateway.key,
        "ANTHROPIC_MODEL": gateway.model,
        **{f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL": gateway.model for family in families},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(gateway.context_length),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(CLAUDE_IDLE_LIMIT_MS),
    }
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


def _toml(text: str) -> str:
    """JSON's escapes are TOML's too, but TOML has no surrogate pairs and no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _codex(gateway: Gateway) -> str:
    # With dotted keys and no table header, the lines cannot capture the settings that follow them.
    lines = f"""\
model = {_toml(gateway.model)}
model_context_window = {gateway.context_length}
model_provider = "forebay"
model_providers.forebay.name = "Forebay"
model_providers.forebay.base_url = {_toml(f"{gateway.url}/v1")}
model_providers.forebay.wire_api = "responses"
model_providers.forebay.experimental_bearer_token = {_toml(gateway.key)}"""
    if gateway.context_length <= CODEX_MAX_CONTEXT:
        return lines
    return f"{lines}\nmodel_providers.forebay.model_catalog_url = {_toml(f'{gateway.url}/codex/models')}"


def _opencode_model(context_length: int, *, reads_images: bool) -> dict[str, object]:
    # opencode compacts once less than `output` is left.
    output = min(OPENCODE_MAX_OUTPUT, context_length // 4)
    return {
        "reasoning": True,
        "limit": {"context": context_length, "output": output},
        "attachment": reads_images,
        "modalities": {"input": ["text", "image"] if reads_images else ["text"], "output": ["text"]},
    }


def _opencode(gateway: Gateway) -> str:
    roles = {"model": f"forebay/{gateway.model}"}
    models = {gateway.model: _opencode_model(gateway.context_length, reads_images=gateway.reads_images)}
    if side := gateway.side_model:
        roles["small_model"] = f"forebay/{side.name}"
        models[side.name] = _opencode_model(side.context_length, reads_images="image" in side.modalities)
    provider = {
        "name": "Forebay",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{gateway.url}/v1", "apiKey": gateway.key},
        "models": models,
    }
    text = json.dumps({**roles, "provider": {"forebay": provider}}, indent=2)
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
    images = (
        "reads images" if gateway.reads_images else "reads only text, and gets a placeholder for an image"
    )
    return f"{_where_and_context(agent, gateway)}\nThis model {images}."


def _where_and_context(agent: Agent, gateway: Gateway) -> str:
    if agent is AGENTS["codex"] and gateway.context_length > CODEX_MAX_CONTEXT:
        return (
            f"{agent.where}\nThe last line gives Codex the whole context, through a catalog whose "
            "instructions replace Codex's own. "
            f"Without that line Codex keeps its own, and uses at most {CODEX_MAX_CONTEXT} tokens."
        )
    if gateway.context_length >= MIN_USEFUL_CONTEXT:
        return agent.where
    return (
        f"{agent.where}\nWarning: the context is {gateway.context_length} tokens. "
        f"Below {MIN_USEFUL_CONTEXT}, an agent may compact at every turn or fail to start."
    )
