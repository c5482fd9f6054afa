"""The answer to Claude Code's web search, which is a side request whose only tool is hosted.

The gateway searches nothing. Were the model to answer, the agent would take what it invents for results.
"""

from starlette.responses import PlainTextResponse

from gateway.api.messages.request import MessagesRequest
from gateway.api.messages.tools import decode_tools
from gateway.api.messages.writer import sse_event
from gateway.conversation.parts import BILLING_PREFIX
from gateway.history.reading import split
from gateway.http.exchange import EVENT_STREAM, Exchange, JsonResponse, Response
from scheduler_bridge.client.fleet import new_wire_id

MAX_SEARCH_BYTES = 8 * 1024  # a search is a query and three sentences of system text
ADVICE = "Web search is unavailable on this server, and nothing was searched. Do not try it again."


def answer_search(exchange: Exchange, model: str) -> Response | None:
    """None for any other request, such as that of a chat which merely offers the tool."""
    body = exchange.body
    if len(body) > MAX_SEARCH_BYTES or b'"web_search_' not in body:
        return None
    request, _ = split(MessagesRequest, body)
    if {tool.family for tool in decode_tools(request.tools)} != {"web_search"}:
        return None
    choice = request.tool_choice.type if request.tool_choice else "auto"
    # A proxy drops Claude Code's headers, and keeps its billing line.
    is_claude_code = b"x-claude-code-session-id" in exchange.headers or BILLING_PREFIX.encode() in body
    if choice not in ("any", "tool") and not (choice == "auto" and is_claude_code):
        return None
    return _unavailable(model, stream=bool(request.stream))


def _unavailable(model: str, *, stream: bool) -> Response:
    """As Anthropic's API reports it."""
    key = new_wire_id()
    call_id, error = f"srvtoolu_{key}", {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    blocks: list[object] = [
        {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": call_id, "content": error},
    ]
    usage = {"input_tokens": 0, "output_tokens": 0}
    ending = {"stop_reason": "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{key}", "type": "message", "role": "assistant", "model": model, "usage": usage}
    if not stream:
        content = [*blocks, {"type": "text", "text": ADVICE}]
        return JsonResponse({**message, "content": content, **ending})

    events = [sse_event("message_start", message={**message, "content": [], **dict.fromkeys(ending)})]
    for index, block in enumerate([*blocks, {"type": "text", "text": ""}]):
        events.append(sse_event("content_block_start", index=index, content_block=block))
        if index == len(blocks):
            delta = {"type": "text_delta", "text": ADVICE}
            events.append(sse_event("content_block_delta", index=index, delta=delta))
        events.append(sse_event("content_block_stop", index=index))
    events += sse_event("message_delta", delta=ending, usage=usage), sse_event("message_stop")
    return PlainTextResponse(b"".join(events), media_type=EVENT_STREAM.decode())
