"""`forebay connect`: the settings that point a coding agent at a running gateway."""

import json
import re
import shlex
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Annotated, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
from click import ClickException
from msgspec import Meta, Struct

from gateway.errors import excerpt

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT_S = 10
MAX_ANSWER_BYTES = 2**20
# Without a key of ours, an agent would ask its user to log in, or send us the key of its vendor.
NO_KEY = "none"
# Claude Code and opencode set up to 33,000 tokens aside, and an agent's first prompt takes thousands more.
MIN_USEFUL_CONTEXT = 65_536
OPENCODE_MAX_OUTPUT = 32_000

_URL = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[\da-f:.]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<prefix>(?:/[\w.~%-]+)*?)(?:/v1)?/*",
    re.ASCII | re.IGNORECASE,
)


class Gateway(NamedTuple):
    url: str  # without /v1
    key: str
    model: str
    context_length: int


class _Ready(Struct):
    status: Literal["ready"]


class _Model(Struct):
    id: str
    max_model_len: int
    owned_by: Literal["forebay"]


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class _Error(Struct):
    message: str
    code: Literal["invalid_api_key", "forbidden", "unavailable"]


class _Refusal(Struct):
    error: _Error


def root_url(typed: str) -> str:
    match = _URL.fullmatch(typed.strip())
    if not match or int(match["port"] or 0) > 65535:
        raise ClickException(f"--url: {excerpt(typed)} is not an address such as {DEFAULT_URL}")
    port = f":{match['port']}" if match["port"] else ""
    return f"{(match['scheme'] or 'http').lower()}://{match['host']}{port}{match['prefix']}"


def ask(typed_url: str, typed_key: str) -> Gateway:
    url, key = root_url(typed_url), typed_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise ClickException("--api-key: agents can send only keys of printable ASCII characters")
    # Until a scheduler is ready, the context length is the model's own and may be more than the engine holds.
    _get(url, "/ready", key, _Ready)
    model = _get(url, "/v1/models", key, _Models).data[0]
    return Gateway(url, key or NO_KEY, model.id, model.max_model_len)


def _get(url: str, path: str, key: str, kind: type[T]) -> T:
    """`http.client` follows no redirect and uses no proxy, so the key goes only where the user said."""
    parts = urlsplit(url)
    opener = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(opener(parts.netloc, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", parts.path + path, headers={"Authorization": f"Bearer {key or NO_KEY}"})
            response = connection.getresponse()
            body = response.read(MAX_ANSWER_BYTES)
    except (OSError, UnicodeError) as error:
        raise ClickException(f"cannot reach {url} ({error}); start `forebay serve`, or check --url") from None
    except HTTPException:
        raise ClickException(f"{url} is not a Forebay gateway: its answer is not HTTP") from None
    try:
        if response.status == 200:
            return msgspec.json.decode(body, type=kind)
        refusal = msgspec.json.decode(body, type=_Refusal).error
    except (ValueError, RecursionError):
        raise ClickException(
            f"{url} is not a Forebay gateway: {path} gave an unknown answer (HTTP {response.status})"
        ) from None
    if refusal.code == "invalid_api_key":
        problem = "does not accept this key; check" if key else "needs a key; give"
        raise ClickException(f"{url} {problem} --api-key or FOREBAY_API_KEY")
    problem = "is not ready" if refusal.code == "unavailable" else "refused"
    raise ClickException(f"{url} {problem}: {excerpt(refusal.message, 300)}")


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
