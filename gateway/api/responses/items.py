"""The parts of a reply as a response's output items, which a client sends back as they are."""

from typing import Any

import msgspec

from gateway.api.responses.reasoning import ReasoningForms, summary_part, to_encrypted_content
from gateway.conversation.turns import Tool
from gateway.generation.reply_parts import ReplyPart
from gateway.json_types import JsonObject


def content_part(part: ReplyPart) -> JsonObject:
    if part.kind == "thought":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def output_item(
    part: ReplyPart, key: str, status: str, tool: Tool | None, forms: ReasoningForms
) -> JsonObject:
    """`key` makes the ids unique across a conversation. `tool` is a call's, if it was declared."""
    if part.kind == "thought":
        return _reasoning_item(part, key, status, forms)
    if part.kind == "text":
        content = [content_part(part)] if part.pieces else []
        return {
            "type": "message",
            "id": f"msg_{key}",
            "status": status,
            "role": "assistant",
            "content": content,
        }

    if tool and tool.finds_tools:
        return {
            "type": "tool_search_call",
            "id": f"tsc_{key}",
            "status": status,
            "call_id": f"call_{key}",
            "execution": "client",
            "arguments": msgspec.json.decode(part.text) if part.closed else {},
        }
    call: JsonObject = {"status": status, "call_id": f"call_{key}", "name": tool.name if tool else part.name}
    if tool and tool.namespace:
        call["namespace"] = tool.namespace
    if tool and tool.custom:
        text = _free_text(part.text) if part.closed else ""
        return {"type": "custom_tool_call", "id": f"ctc_{key}", **call, "input": text}
    return {"type": "function_call", "id": f"fc_{key}", **call, "arguments": part.text}


def _reasoning_item(part: ReplyPart, key: str, status: str, forms: ReasoningForms) -> JsonObject:
    # Codex loses a reasoning item that has no `summary`.
    item: JsonObject = {
        "type": "reasoning",
        "id": f"rs_{key}",
        "status": status,
        "summary": [],
        "content": [],
    }
    if part.pieces:
        item["content"] = [content := content_part(part)]
        if forms.summary:
            item["summary"] = [summary_part(content["text"])]
        if forms.encrypted:
            item["encrypted_content"] = to_encrypted_content(content["text"])
    return item


def _free_text(arguments: str) -> str:
    """A custom tool's one string, even if the model gave it another name than `input`."""
    values = msgspec.json.decode(arguments, type=dict[str, Any])
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments
