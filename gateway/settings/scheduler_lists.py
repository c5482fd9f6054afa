"""The scheduler lists of the config file, which may change while the gateway runs."""

import logging

from gateway.settings.fields import ConfigFile, GatewaySettings
from gateway.settings.loading import convert, read_config, read_model_table
from scheduler_bridge.addresses import check_address
from scheduler_bridge.errors import StartupError

logger = logging.getLogger("forebay.config")


class SchedulerLists:
    """Reads the lists again. Nothing else in the file takes effect before the gateway's next start."""

    def __init__(self, settings: GatewaySettings, file: ConfigFile) -> None:
        self._settings, self._file = settings, file
        self._problems: list[str] = []

    def read(self) -> dict[str, tuple[str, ...]]:
        """By the model's name. A list that cannot be used is left out, and the log says why once. Blocks."""
        if not self._followed():
            return {}
        lists, problems = {}, []
        try:
            saved = self._saved()
            for name, model in self._followed().items():
                try:
                    lists[name] = self._checked(name, model, saved.get(name, {}))
                except StartupError as error:
                    problems.append(str(error))
        except StartupError as error:
            problems.append(str(error))
        for problem in problems:
            if problem not in self._problems:
                logger.error("%s; the last good list of schedulers stays in force", problem)
        self._problems = problems
        return lists

    @property
    def _default_name(self) -> str:
        return self._settings.served_model_name or self._settings.model

    def _followed(self) -> dict[str, str | None]:
        """The models whose lists come from the file, each with the `model` that the file gave it at first."""
        followed: dict[str, str | None] = {table.name: table.values["model"] for table in self._file.models}
        if self._file.lists_schedulers:
            followed[self._default_name] = self._file.default_model
        return followed

    def _saved(self) -> dict[str, dict[str, object]]:
        top, tables = read_config(self._file.path)
        saved = {
            name: read_model_table(self._file.path, name, table).values for name, table in tables.items()
        }
        wanted = {name: value for name, value in top.items() if name in ("model", "scheduler")}
        return saved | {self._default_name: convert(GatewaySettings, wanted)}

    def _checked(self, name: str, model: str | None, values: dict[str, object]) -> tuple[str, ...]:
        addresses = values.get("scheduler")
        if not (addresses and isinstance(addresses, tuple)):
            raise StartupError(f"{self._file.path} lists no scheduler for {name}")
        # A file that names another model is meant for a successor, and so are the schedulers that it lists.
        if values.get("model") != model:
            raise StartupError(f"{self._file.path} gives {name} another `model`, which needs a new gateway")
        for address in addresses:
            check_address(f"{self._file.path}: scheduler", address, self._settings.bridge_keys)
        return addresses
