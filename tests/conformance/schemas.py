"""Schemas that neither model follows by itself. Each allows only short values, so that replies end."""

import json

import jsonschema

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "days", "metric"],
    "additionalProperties": False,
}
CLOCK = {
    "type": "object",
    "properties": {"zone": {"enum": ["UTC", "CET"]}},
    "required": ["zone"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": WEATHER, "clock": CLOCK}


def reply_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def tools(**fields):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema, **fields}}
        for name, schema in SCHEMAS.items()
    ]


def valid_calls(completion):
    """The names of the calls made, once their arguments have been validated."""
    choice = completion.choices[0]
    assert choice.finish_reason == "tool_calls", choice
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return [call.function.name for call in choice.message.tool_calls]
