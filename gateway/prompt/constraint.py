"""What a request promises about its reply, as a JSON Schema or an xgrammar structural tag.

The grammar starts where the reasoning ends. It is only written here: an engine compiles it.
"""

from typing import Any

import msgspec

from gateway.errors import InvalidRequest, excerpt
from gateway.prompt.conversation import ReplyFormat, Setup, Tool
from gateway.prompt.dialects import DSML, GAP, Dialect
from gateway.prompt.nesting import nests_deeper
from scheduler_bridge.protocol import Constraint

Json = dict[str, Any]

MAX_NESTING = 64  # vLLM's limit, which counts a structural tag's own levels too
TAG_NESTING = 10  # the most levels that a structural tag puts around a schema
# A model that the grammar keeps from what it wants to write fills the reply with white space, if it may.
ARGUMENT_SPACES, REPLY_SPACES = 8, 32


def constrain(setup: Setup, dialect: Dialect, *, in_block: bool) -> Constraint | None:
    """`in_block`: the prompt ends with the line that opens the block of calls."""
    if not setup.is_constrained:
        return None
    reply_format = setup.reply_format
    if reply_format and not setup.tools:
        return Constraint("json_schema", _dump(_reply_schema(reply_format, MAX_NESTING)))

    calls = {
        "type": "tags_with_separator",
        "tags": [_call(tool, dialect, checked=tool.strict or setup.must_call) for tool in setup.tools],
        "separator": "",
        "at_least_one": True,
        "stop_after_first": not setup.parallel_calls,
    }
    opener, closer = _literal(f"<{DSML}{dialect.block}>\n"), _literal(f"</{DSML}{dialect.block}>")
    only_calls = _sequence(_optional(_literal(GAP)), opener, calls, closer)
    if in_block:
        reply = _sequence(calls, closer)
    elif setup.must_call:
        reply = only_calls
    elif reply_format:
        answer = _json(_reply_schema(reply_format, MAX_NESTING - TAG_NESTING), "json", REPLY_SPACES)
        reply = {"type": "or", "elements": [answer, only_calls]}
    else:
        # The reply parser also takes a call with no block around it, so the text may hold no tag at all.
        reply = _sequence(_text_without(DSML), _optional(_sequence(opener, calls, closer)))
    return Constraint("structural_tag", _dump({"type": "structural_tag", "format": reply}))


def _call(tool: Tool, dialect: Dialect, *, checked: bool) -> Json:
    name = dialect.qualify(tool.name, tool.namespace)
    if checked:
        where = f"tools: the schema of {excerpt(name)}"
        if tool.parameters.get("type", "object") != "object":
            raise InvalidRequest(f"{where} must have the type object")
        schema = _within(tool.parameters or {"type": "object"}, MAX_NESTING - TAG_NESTING, where)
        arguments = _json(schema, dialect.xgrammar_style, ARGUMENT_SPACES)
    else:
        arguments = _text_without(DSML + dialect.invoke, DSML + dialect.block)
    begin, end = f'<{DSML}{dialect.invoke} name="{name}">\n', f"</{DSML}{dialect.invoke}>\n"
    return {"type": "tag", "begin": begin, "content": arguments, "end": end}


def _reply_schema(reply_format: ReplyFormat, max_nesting: int) -> Json:
    if reply_format.schema is None:
        return {"type": "object"}
    return _within(reply_format.schema, max_nesting, "the schema of the reply format")


def _within(schema: Json, max_nesting: int, where: str) -> Json:
    if nests_deeper(schema, max_nesting):
        raise InvalidRequest(f"{where} is nested more than {max_nesting} levels deep")
    return schema


def _json(schema: Json, style: str, max_spaces: int) -> Json:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": max_spaces}


def _literal(text: str) -> Json:
    return {"type": "const_string", "value": text}


def _text_without(*excluded: str) -> Json:
    return {"type": "any_text", "excludes": excluded}


def _optional(content: Json) -> Json:
    return {"type": "optional", "content": content}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def _dump(spec: Json) -> str:
    return msgspec.json.encode(spec).decode()
