"""Checks of what a reply holds: reasoning apart from the answer, and JSON that keeps to its schema."""

from typing import Literal

import msgspec

from gateway.commands.check.deployment import Deployment, user
from gateway.commands.check.results import Failed, Finding, Skipped
from gateway.errors import excerpt

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}, "size": {"enum": ["size-1", "size-2"]}},
    "required": ["city", "size"],
    "additionalProperties": False,
}

_CHECK_THE_DIALECT = (
    "see that --dialect or --chat-template is this model's, and that the engine has its weights"
)


class _City(msgspec.Struct, forbid_unknown_fields=True):
    city: str
    size: Literal["size-1", "size-2"]


def reasoning(deployment: Deployment) -> Finding:
    reply = deployment.chat([user("What is 17 + 25? Answer briefly.")], enable_thinking=True)
    if not reply.reasoning and not deployment.has_thinking_switch:
        raise Skipped("this model does not reason")
    if not reply.reasoning.strip():
        raise Failed(f"no reasoning came before {excerpt(reply.text, 80)}", _CHECK_THE_DIALECT)
    if not reply.text.strip():
        raise Failed(f"the reasoning never ended: {excerpt(reply.reasoning, 80)}", _CHECK_THE_DIALECT)
    if "42" not in reply.text or "think>" in reply.text:
        raise Failed(f"the answer to 17 + 25 was {excerpt(reply.text, 80)}", _CHECK_THE_DIALECT)
    return Finding("reasoned, and then answered rightly")


def schema(deployment: Deployment) -> Finding:
    # The question does not ask for JSON, so that a reply is unlikely to fit unless the engine makes it.
    reply_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA, "strict": True}}
    advice = (
        "start the engine with structured output on; the scheduler says at start-up what its launch lacks"
    )
    try:
        reply = deployment.chat([user("Name a city.")], response_format=reply_format)
    except Failed as failure:
        if "cannot enforce" in str(failure):
            failure.advice = advice
        raise
    try:
        msgspec.json.decode(reply.text, type=_City)
    except msgspec.DecodeError:
        raise Failed(f"the reply does not fit its schema: {excerpt(reply.text, 80)}", advice) from None
    return Finding("the reply fits its schema")
