"""Choosing how calls are read, from the way a template writes one."""

from gateway.formats.glm import GlmFormat
from gateway.formats.hermes import HermesFormat
from gateway.formats.interface import CallFormat
from gateway.formats.qwen3_xml import Qwen3XmlFormat
from gateway.reply.tags import Tag

FORMATS: dict[str, CallFormat] = {each.name: each for each in (HermesFormat(), Qwen3XmlFormat(), GlmFormat())}


def format_of(prompt: str, tool: str, parameter: str) -> CallFormat | None:
    """The format whose scanner finds, in a prompt, a call of this tool with this parameter."""
    for each in FORMATS.values():
        scanner = each.scanner({tool: {}})
        tags = {(tag.kind, tag.name) for tag in scanner.feed(prompt) if isinstance(tag, Tag)}
        if {("call_open", tool), ("parameter_open", parameter)} <= tags:
            return each
    return None
