"""What the three conversation APIs read alike: text parts, arguments, tools and reply formats."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.admission.decoding import decode, mend_surrogates
from gateway.admission.nesting import nests_deeper
from gateway.admission.values import OBJECT_LIMIT, check_part
from gateway.conversation.images import ReadAttachment
from gateway.conversation.turns import Developer, ReplyFormat, System, Tool
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import BodyTooLarge, InvalidRequest, excerpt

# Far enough below Python's recursion limit that whatever is read can also be written.
MAX_NESTING = 128
NULL = Raw(b"null")
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
IMAGES = frozenset({"image", "image_url", "input_image", "computer_screenshot"})
ATTACHMENTS = {
    **dict.fromkeys(IMAGES, "image"),
    "document": "document",
    "file": "document",
    "input_file": "document",
    "container_upload": "document",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
    "input_video_reference": "video",
}
TEXTS = frozenset({"text", "input_text", "output_text", "reasoning_text", "summary_text"})
# Claude Code opens its system prompt with a line that changes between requests.
BILLING_PREFIX = "x-anthropic-billing-header:"

_decode_string = msgspec.json.Decoder(str).decode
_decode_object = msgspec.json.Decoder(dict[str, Any] | None).decode
_decode_string_or_object = msgspec.json.Decoder(str | dict[str, Any] | None).decode


class ContentPart(Struct, gc=False):
    """One part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    # An image stays undecoded here: megabytes of base64 are read off the loop, if at all.
    image_url: Raw = NULL
    source: Raw = NULL  # where a proxy leaves Anthropic's
    detail: Raw = NULL


def join_parts(
    content: str | Sequence[ContentPart | str] | None,
    unknown: UnknownTypes,
    separator: str = "\n\n",
    *,
    attach: ReadAttachment,
) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return separator.join([_part_text(part, unknown, attach) for part in content])


def _part_text(part: ContentPart | str, unknown: UnknownTypes, attach: ReadAttachment) -> str:
    if isinstance(part, str):
        return part
    if part.type in TEXTS:
        return part.text or ""
    if part.type == "encrypted_content":  # Codex's name for a subagent's task, which our model wrote as text
        return part.encrypted_content or ""
    if part.type in IMAGES:
        return attach("image", part.source if part.image_url is NULL else part.image_url, part.detail)
    if part.type not in ATTACHMENTS and part.type != "refusal":
        unknown.note(part.type)
    if part.text is not None or part.type.endswith("text"):
        return part.text or ""
    if part.refusal is not None:
        return part.refusal
    return attach(ATTACHMENTS.get(part.type, "attachment"), NULL, NULL)


def output_text(
    output: str | Sequence[ContentPart | str] | dict[str, Raw] | None,
    unknown: UnknownTypes,
    attach: ReadAttachment,
) -> str:
    """A tool's result. An object is shown as JSON, unless it is an image part."""
    if not isinstance(output, dict):
        return join_parts(output, unknown, attach=attach)
    if read_text(output.get("type", NULL)) in IMAGES and output.keys() & {"image_url", "source", "file_id"}:
        json = output.get("image_url", output.get("source", NULL))
        return attach("image", json, output.get("detail", NULL))
    return msgspec.json.encode(output).decode(errors="replace")


def without_billing_line(text: str) -> str:
    """A proxy may have joined it to the system text, so only the line goes."""
    return text.partition("\n")[2].lstrip("\r\n") if text.startswith(BILLING_PREFIX) else text


def instruction(role: str, text: str) -> tuple[System | Developer, ...]:
    """The turn of a system or developer message, unless it is empty."""
    if not (text := without_billing_line(text)):
        return ()
    return (System(text) if role == "system" else Developer(text),)


def read_text(raw: Raw) -> str:
    """A string's text, or any other value as it was sent."""
    text = str(raw, "utf-8", "replace")
    return _decode_string(text) if text.startswith('"') else text


def read_arguments(raw: Raw) -> dict[str, Any] | str:
    """A past call's arguments, sent as an object or as JSON in a string. What is neither stays text."""
    if len(raw) <= 2 * MAX_NESTING:  # most are too short to pass any limit
        try:
            value = _decode_string_or_object(raw)
            return (_decode_object(value) if isinstance(value, str) else value) or {}
        except (msgspec.DecodeError, UnicodeDecodeError):
            pass
    text = read_text(raw)
    if not text or text.isspace():
        return {}
    try:
        if len(text) > OBJECT_LIMIT.harmless_bytes:
            check_part(text.encode(), "arguments", OBJECT_LIMIT)
        arguments = _parse_arguments(text)
    except (msgspec.DecodeError, RecursionError, BodyTooLarge):
        return text
    return text if _too_deep(text, arguments) else arguments or {}


def _parse_arguments(text: str) -> dict[str, Any] | None:
    arguments: dict[str, Any] | None
    try:
        arguments = _decode_object(text)
    except msgspec.DecodeError:
        # Half an emoji, escaped twice, is out of reach of the repair of the body.
        arguments = _decode_object(mend_surrogates(text.encode()))
    return arguments


def read_object(raw: Raw, where: str) -> dict[str, Any] | None:
    """A free-form object, such as a schema."""
    if raw is NULL:
        return None
    check_part(raw, where, OBJECT_LIMIT)
    value: dict[str, Any] | None = decode(_decode_object, raw, where)
    if _too_deep(str(raw, "utf-8"), value):
        raise InvalidRequest(f"{where}: nested more than {MAX_NESTING} levels deep")
    return value


def _too_deep(text: str, value: object) -> bool:
    # Counting brackets is cheap, and shows for nearly every value that its depth need not be measured.
    return text.count("{") + text.count("[") > MAX_NESTING and nests_deeper(value, MAX_NESTING)


class Function(Struct, kw_only=True):
    """A tool's declaration, in either of OpenAI's APIs."""

    name: str = ""
    description: str | None = None
    parameters: Raw = NULL
    strict: bool | None = None

    def tool(self, where: str, *, custom: bool = False) -> Tool:
        if not self.name:
            raise InvalidRequest(f"{where}.name: a tool needs a name")
        parameters = CUSTOM_PARAMETERS if custom else read_object(self.parameters, f"{where}.parameters")
        return Tool(self.name, self.description or "", parameters or {}, bool(self.strict), custom=custom)


def choose_tools(
    tools: Sequence[Tool], mode: str, names: Sequence[str] | None = None
) -> tuple[tuple[Tool, ...], bool]:
    """Apply `tool_choice`: the tools that the model is shown, and whether it must call one."""
    if mode == "none":
        return (), False
    if names is not None:
        wanted, declared = set(names), {tool.name for tool in tools}
        if unknown := [name for name in names if name not in declared]:
            raise InvalidRequest(f"tool_choice: {excerpt(unknown[0])} is not a function in `tools`")
        tools = [tool for tool in tools if tool.name in wanted]
    if mode == "required" and not tools:
        raise InvalidRequest("tool_choice: a call is required, but `tools` has no function")
    return tuple(tools), mode == "required"


def read_format(kind: str, schema: Raw, where: str) -> ReplyFormat | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return ReplyFormat()
    if kind != "json_schema":
        raise InvalidRequest(
            f"{where}.type: {excerpt(kind)} is not supported; use json_object or json_schema"
        )
    found = read_object(schema, f"{where}.schema")
    if found is None:
        raise InvalidRequest(f"{where}: json_schema needs a `schema`")
    return ReplyFormat(found)
