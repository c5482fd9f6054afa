"""The type of a decoded JSON object."""

from typing import Any, TypeAlias

JsonObject: TypeAlias = dict[str, Any]
