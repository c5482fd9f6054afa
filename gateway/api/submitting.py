"""Handing a generation to the schedulers, and taking it back when its request ends."""

from functools import partial

from gateway.generation.generation import Generation
from gateway.http.exchange import Exchange
from gateway.observe.record import Record
from gateway.services import Services

# The first group that a request has names its conversation. Subagents differ in the later headers.
CONVERSATION_HEADERS = (
    (b"x-claude-code-session-id", b"x-claude-code-agent-id"),
    (b"thread-id",),
    (b"x-session-affinity",),
    (b"x-session-id",),
    (b"session-id",),
)
_NAMING_HEADERS = frozenset(names[0] for names in CONVERSATION_HEADERS)
# How each route's writer begins a reply's id. `/generate` gives the `rid`, and Responses notes its own.
REPLY_ID_PREFIXES = {
    "/v1/chat/completions": "chatcmpl-",
    "/v1/completions": "cmpl-",
    "/v1/messages": "msg_",
}


async def submit(services: Services, exchange: Exchange, generation: Generation) -> None:
    """Await the schedulers' verdict. It comes before the response's headers, so a refusal has a status."""
    record = exchange.record
    conversation = conversation_name(exchange)
    if services.settings.request_log == "prompts":
        generation.keep_written_ids()
    services.live.add(generation, exchange, conversation)
    exchange.at_end(partial(_close, services, generation, record))
    await generation.submit(conversation, exchange.allowance)
    for choice in generation.first_choices:
        services.metrics.count_prompt(record.model, len(choice.prompt_ids))
    prefix = REPLY_ID_PREFIXES.get(record.route)
    record.reply_id = prefix + generation.id if prefix else generation.choices[0].request.label
    record.lap("admit")


def _close(services: Services, generation: Generation, record: Record) -> None:
    services.live.remove(generation)
    generation.close()
    if generation.is_accepted:
        generation.describe(record)


def conversation_name(exchange: Exchange) -> str | None:
    if _NAMING_HEADERS.isdisjoint(exchange.headers):
        return None
    for names in CONVERSATION_HEADERS:
        if names[0] in exchange.headers:
            return "/".join([exchange.header(name)[:128] for name in names]) or None
    return None
