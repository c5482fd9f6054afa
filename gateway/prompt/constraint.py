"""What a request promises about its reply, as a grammar for the engine."""

import msgspec

from gateway.prompt.conversation import Setup
from gateway.prompt.dialects import Dialect
from scheduler_bridge.protocol import Constraint


def constrain(setup: Setup, dialect: Dialect, *, in_block: bool) -> Constraint | None:
    if setup.reply_format is None or setup.tools:
        return None
    schema = setup.reply_format.schema
    return Constraint(
        "json_schema", msgspec.json.encode({"type": "object"} if schema is None else schema).decode()
    )
