"""What a response says of its request."""

import msgspec
from msgspec import Raw

from gateway.admission.decoding import decode
from gateway.api.responses.envelope import EMPTY_LIST, EMPTY_OBJECT, PLAIN_TEXT, ResponseObject
from gateway.api.responses.request import ResponsesRequest, ToolChoice
from gateway.api.responses.setup_items import TextOptions
from gateway.conversation.parts import NULL
from gateway.conversation.turns import Setup
from gateway.json_types import JsonObject
from scheduler_bridge.protocol import Sampling

# A longer field looks unstated, because a response is written on the loop and held until it ends.
MAX_REPEATED = 2**20  # bytes of JSON, or characters of a string
_EFFORTS = ("low", "medium", "high", "xhigh")  # those that the schema has
_FUNCTION = Raw(b'"function"')
_UNSTATED_FUNCTION = {"type": _FUNCTION, "description": NULL, "parameters": NULL, "strict": NULL}
_decode_tools = msgspec.json.Decoder(list[dict[str, Raw]] | None).decode


def echo(model: str, request: ResponsesRequest, setup: Setup, sampling: Sampling) -> ResponseObject:
    """None of its fields keeps the body in memory."""
    metadata = request.read_metadata() if len(request.metadata) <= MAX_REPEATED else None
    return ResponseObject(
        model,
        instructions=_short(request.instructions),
        tools=_tools(request.tools),
        tool_choice=_tool_choice(request.tool_choice or "auto"),
        parallel_tool_calls=setup.parallel_calls,
        text=_text(request.text),
        reasoning={"effort": _effort(request, setup), "summary": request.summary()},
        max_output_tokens=request.max_output_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        metadata=metadata or EMPTY_OBJECT,
        safety_identifier=_short(request.safety_identifier),
        prompt_cache_key=_short(request.prompt_cache_key),
    )


def _short(text: str | None) -> str | None:
    return None if text and len(text) > MAX_REPEATED else text


def _tools(sent: Raw) -> Raw:
    if sent is NULL or len(sent) > MAX_REPEATED:
        return EMPTY_LIST
    json = bytes(sent)
    if not json.isascii():  # nothing has looked at the fields that the gateway ignores
        json = json.decode(errors="replace").encode()
    tools = [
        _UNSTATED_FUNCTION | tool if tool.get("type", _FUNCTION) == _FUNCTION else tool
        for tool in decode(_decode_tools, json, "tools") or ()
    ]
    # A line break would end a stream's event, and in JSON it can only be white space.
    return Raw(msgspec.json.encode(tools).replace(b"\n", b" ").replace(b"\r", b" "))


def _tool_choice(choice: str | ToolChoice) -> object:
    if isinstance(choice, str):
        return choice
    if len(msgspec.json.encode(choice)) > MAX_REPEATED:
        return "auto"
    if choice.type == "allowed_tools":
        return {"type": choice.type, "mode": choice.mode or "auto", "tools": choice.tools}
    return choice


def _text(options: TextOptions | None) -> JsonObject | Raw:
    if not (options and (asked := options.format)):
        return PLAIN_TEXT
    if asked.type != "json_schema":
        return {"format": {"type": asked.type}}
    name, description = _short(asked.name) or "", _short(asked.description)
    stated = {"name": name, "description": description, "strict": bool(asked.strict)}
    return {"format": {"type": asked.type, **stated, "schema": None}}  # Open Responses allows only null


def _effort(request: ResponsesRequest, setup: Setup) -> str | None:
    if not setup.thinking:
        return "none"
    if request.reasoning and request.reasoning.effort in _EFFORTS:
        return str(request.reasoning.effort)
    return None if isinstance(setup.effort, int) else "xhigh" if setup.effort == "max" else setup.effort
