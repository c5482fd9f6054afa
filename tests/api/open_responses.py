"""Checks against the OpenAPI description of Open Responses: `open-responses.json` in REQUEST_SETS."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

PATH = Path(os.environ.get("REQUEST_SETS", "/nonexistent")) / "open-responses.json"
needs_schema = pytest.mark.skipif(not PATH.exists(), reason="REQUEST_SETS has no open-responses.json")
# Where the description names an event differently from OpenAI's SDK, the gateway sends OpenAI's name.
ITS_NAMES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}


@cache
def _components():
    return json.loads(PATH.read_text())["components"]


def check(value, name="ResponseResource"):
    Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": _components()}).validate(
        value
    )


def check_event(event):
    kind = ITS_NAMES.get(event["type"], event["type"])
    (name,) = (
        name
        for name, schema in _components()["schemas"].items()
        if name.endswith("StreamingEvent") and schema["properties"]["type"]["enum"] == [kind]
    )
    check(event | {"type": kind}, name)
