"""`forebay connect`: the settings that point a coding agent at a running gateway."""

import re
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Annotated, Literal, TypeVar
from urllib.parse import quote, urlsplit

import msgspec
from click import ClickException
from msgspec import Meta, Struct

from gateway.agent_settings import NO_KEY, Gateway, Listed, gateway_for
from gateway.errors import excerpt

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT_S = 10
MAX_ANSWER_BYTES = 2**20

_URL = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>[\w.-]+|\[[\da-f:.]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<prefix>(?:/[\w.~%-]+)*?)(?:/v1)?/*",
    re.ASCII | re.IGNORECASE,
)


class _Ready(Struct):
    status: Literal["ready"]


class _Model(Struct):
    id: str
    max_model_len: int
    owned_by: Literal["forebay"]
    aliases: tuple[str, ...] = ()
    input_modalities: tuple[str, ...] = ()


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


def tidy_key(typed: str) -> str:
    key = typed.strip()
    if not (key.isascii() and key.isprintable()):
        raise ClickException("--api-key: agents can send only keys of printable ASCII characters")
    return key


def ask(typed_url: str, typed_key: str, typed_model: str = "") -> Gateway:
    url, key = root_url(typed_url), tidy_key(typed_key)
    # Until a scheduler is ready, the context length is the model's own and may be more than the engine holds.
    name = typed_model.strip()
    get_json(url, f"/ready?model={quote(name, errors='replace')}" if name else "/ready", key, _Ready)
    listed = get_json(url, "/v1/models", key, _Models).data
    models = [Listed(each.id, each.max_model_len, each.aliases, each.input_modalities) for each in listed]
    named = [model for model in models if not name or model.name.casefold() == name.casefold()]
    if not named:
        names = ", ".join(excerpt(model.name, 100) for model in models)
        raise ClickException(f"--model: {url} has no {excerpt(name)}; it serves {names}")
    return gateway_for(url, key or NO_KEY, named[0], models)


def get_json(url: str, path: str, key: str, kind: type[T], max_bytes: int = MAX_ANSWER_BYTES) -> T:
    """`http.client` follows no redirect and uses no proxy, so the key goes only where the user said."""
    parts = urlsplit(url)
    opener = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(opener(parts.netloc, timeout=TIMEOUT_S)) as connection:
            connection.request("GET", parts.path + path, headers={"Authorization": f"Bearer {key or NO_KEY}"})
            response = connection.getresponse()
            body = response.read(max_bytes)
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
