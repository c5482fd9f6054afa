"""What a request promises about its reply, as a JSON Schema or an xgrammar structural tag.

The grammar starts where the reasoning ends. It is only written here: an engine compiles it.
"""

from collections.abc import Callable

import msgspec

from gateway.admission.nesting import nests_deeper
from gateway.conversation.turns import ReplyFormat, Setup, Tool
from gateway.errors import InvalidRequest, excerpt
from gateway.formats.grammar import REPLY_SPACES, json_value, literal, optional, sequence, text_without
from gateway.formats.interface import CallFormat
from gateway.json_types import JsonObject
from scheduler_bridge.protocol import Constraint

MAX_SCHEMA_NESTING = 64  # vLLM's limit, which counts a structural tag's own levels too
TAG_NESTING = 10  # the most levels that a structural tag puts around a schema


def constrain(
    setup: Setup, calls: CallFormat, tool_name: Callable[[Tool], str], *, in_block: bool
) -> Constraint | None:
    """`in_block`: the prompt ends with the line that opens the block of calls."""
    if not setup.is_constrained:
        return None
    reply_format = setup.reply_format
    if reply_format and not setup.tools:
        return Constraint("json_schema", _dump(_reply_schema(reply_format, MAX_SCHEMA_NESTING)))

    tools = [
        (name, _tool_schema(tool, name) if tool.strict or setup.must_call else None)
        for tool, name in zip(setup.tools, map(tool_name, setup.tools), strict=True)
    ]
    block = calls.grammar(tools, parallel=setup.parallel_calls, in_block=in_block)
    only_calls = sequence(optional(literal(calls.gap)), *block)
    if in_block:
        reply = sequence(*block)
    elif setup.must_call:
        reply = only_calls
    elif reply_format:
        answer = json_value(
            _reply_schema(reply_format, MAX_SCHEMA_NESTING - TAG_NESTING), "json", REPLY_SPACES
        )
        reply = {"type": "or", "elements": [answer, only_calls]}
    else:
        # The reply parser also takes a call with no block around it, so the text may hold no tag at all.
        reply = sequence(text_without(*calls.markers), optional(sequence(*block)))
    return Constraint("structural_tag", _dump({"type": "structural_tag", "format": reply}))


def _tool_schema(tool: Tool, name: str) -> JsonObject:
    where = f"tools: the schema of {excerpt(name)}"
    if tool.parameters.get("type", "object") != "object":
        raise InvalidRequest(f"{where} must have the type object")
    return _within(tool.parameters or {"type": "object"}, MAX_SCHEMA_NESTING - TAG_NESTING, where)


def _reply_schema(reply_format: ReplyFormat, max_nesting: int) -> JsonObject:
    if reply_format.schema is None:
        return {"type": "object"}
    return _within(reply_format.schema, max_nesting, "the schema of the reply format")


def _within(schema: JsonObject, max_nesting: int, where: str) -> JsonObject:
    if nests_deeper(schema, max_nesting):
        raise InvalidRequest(f"{where} is nested more than {max_nesting} levels deep")
    return schema


def _dump(spec: JsonObject) -> str:
    return msgspec.json.encode(spec).decode()
