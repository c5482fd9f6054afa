"""API keys: who is asking, and what they may do."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.errors import Unauthorized
from gateway.settings.loading import read_toml, tidy_keys, with_multiple
from scheduler_bridge.errors import StartupError

logger = logging.getLogger("forebay.keys")
MAX_PRIORITY = 100


class Key(Struct, frozen=True):
    name: str
    admin: bool = False
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    max_concurrent_requests: Annotated[int, Meta(ge=1)] | None = None
    cache_group: Annotated[str, Meta(min_length=1)] | None = None
    tokens_per_day: Annotated[int, Meta(ge=0)] | None = None

    def priority_for(self, asked: int | None) -> int:
        """Only an admin may go above the key's own priority."""
        if asked is None:
            return self.priority
        return asked if self.admin else min(asked, self.priority)

    def salt_for(self, asked: str | None) -> str | None:
        """No salt that a client asks for can equal another group's."""
        if not self.cache_group and not asked:
            return None
        return hashlib.sha256(msgspec.json.encode([self.cache_group, asked])).hexdigest()[:32]


ANONYMOUS = Key("anonymous", admin=True)
_FILE_FIELDS = ["key", *Key.__struct_fields__[1:]]


def _digest(secret: bytes) -> bytes:
    # Only digests are compared, so the time of a lookup says nothing about how much of a key was right.
    return hashlib.sha256(secret.strip()).digest()


def read_keys(path: Path) -> dict[bytes, Key]:
    tables = tidy_keys(read_toml(path), ["keys"], path).get("keys", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise StartupError(f'{path}: write each key as a table: [keys.NAME], then key = "..."')
    keys: dict[bytes, Key] = {}
    for name, table in tables.items():
        where = f"{path}, [keys.{name}]"
        fields = tidy_keys(table, _FILE_FIELDS, where)
        secret = fields.pop("key", None)
        if not isinstance(secret, str) or not secret.strip():
            raise StartupError(f'{where}: needs a line key = "..."')
        if twin := keys.get(digest := _digest(secret.encode())):
            raise StartupError(f"{where}: has the same key as [keys.{twin.name}]")
        if isinstance(quota := fields.get("tokens_per_day"), str):
            fields["tokens_per_day"] = with_multiple(quota.strip())
        try:
            keys[digest] = msgspec.convert({"name": name, **fields}, Key, strict=False)
        except msgspec.ValidationError as error:
            problem, _, field = str(error).partition(" - at `$.")
            raise StartupError(f"{where}: {field.rstrip('`')}: {problem}") from None
    return keys


class ApiKeys:
    """Identifies a request's key, and reloads the key file."""

    def __init__(self, shared_key: str | None, path: Path | None) -> None:
        self.required = bool(shared_key or path)
        self._path = path
        self._shared = {_digest(shared_key.encode()): Key("--api-key", admin=True)} if shared_key else {}
        self._keys = (read_keys(path) if path else {}) | self._shared
        self._last_read = self._keys
        self._problem = ""
        if path and not self._keys:
            logger.warning(
                '%s has no keys, so every request is refused; add [keys.NAME] and key = "..."', path
            )

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys.values() if self.required else [ANONYMOUS])

    def identify(self, headers: dict[bytes, bytes]) -> Key:
        if not self.required:
            return ANONYMOUS
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        for secret in (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            if secret and (key := self._keys.get(_digest(secret))):
                return key
        raise Unauthorized("a valid API key is required, as `Authorization: Bearer KEY` or `x-api-key: KEY`")

    def reload(self) -> None:
        """A file that has become unreadable leaves the last good keys in force."""
        if self._path is None:
            return
        try:
            keys, self._problem = read_keys(self._path) | self._shared, ""
        except StartupError as error:
            if str(error) != self._problem:
                self._problem = str(error)
                logger.error("keeping the last good keys: %s", error)
            return
        # An editor empties a file before it writes it, so a change counts once it has been read twice.
        if keys == self._last_read and keys != self._keys:
            self._keys = keys
            logger.info("reloaded %s", self._path)
        self._last_read = keys
