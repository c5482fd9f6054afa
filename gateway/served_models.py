"""The models behind one URL, and which of them a request is for."""

import asyncio
import re
from collections.abc import Iterator
from fnmatch import translate
from typing import Any

from gateway.admission.model_name import model_name
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.settings.fields import GatewaySettings
from gateway.tokens.shadow import Shadow
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.errors import StartupError

MAX_NAME_CHARS = 256  # a longer one is matched against no alias


class ServedModels:
    """The default model, and then one for each `[models.NAME]` of the config file."""

    def __init__(self, settings: GatewaySettings, shadow: Shadow) -> None:
        self.default = Model(settings, shadow)
        self._by_name = {self.default.name.casefold(): self.default}
        self._aliases: list[tuple[re.Pattern[str], Model]] = []
        for table in settings.config_file.models if settings.config_file else ():
            try:
                if table.name.casefold() in self._by_name:
                    raise StartupError("another model has this name; rename one")
                model = Model(settings.of_model(table), shadow, table.aliases)
            except StartupError as error:
                raise StartupError(f"[models.{table.name}]: {error}") from error
            self._by_name[table.name.casefold()] = model
            self._aliases += [(re.compile(translate(alias.casefold())), model) for alias in table.aliases]
        self.are_several = len(self._by_name) > 1

    def __iter__(self) -> Iterator[Model]:
        return iter(self._by_name.values())

    def named(self, name: str | None) -> Model:
        """A model's own name wins over an alias, and an earlier alias over a later one."""
        if name is None:
            return self.default
        name = name.strip().casefold()
        if model := self._by_name.get(name):
            return model
        aliases = self._aliases if len(name) <= MAX_NAME_CHARS else ()
        return next((model for pattern, model in aliases if pattern.match(name)), self.default)

    async def requested(self, exchange: Exchange) -> Model:
        """The one that the body's `model` names or, without a body, the URL's `?model=`."""
        if exchange.body:
            return self.named(await model_name(exchange.body))
        return self.named(exchange.request.query_params.get("model") or None)

    async def call(self, method: str, **arguments: object) -> list[Any]:
        """Ask the connected schedulers of every model. Raises NotAccepted if there are none."""
        fleets = [model.fleet for model in self if any(link.welcome for link in model.fleet.links)]
        calls = [fleet.call(method, **arguments) for fleet in fleets or [self.default.fleet]]
        return [answer for answers in await asyncio.gather(*calls) for answer in answers]

    def check_room(self, owner: str) -> None:
        """Raise NotAccepted if no model has room, so that no body need be read to learn which it is for."""
        try:
            self.default.fleet.with_room(owner)
        except NotAccepted:
            if not (self.are_several and any(_has_room(model, owner) for model in self)):
                raise


def _has_room(model: Model, owner: str) -> bool:
    try:
        return bool(model.fleet.with_room(owner))
    except NotAccepted:
        return False
