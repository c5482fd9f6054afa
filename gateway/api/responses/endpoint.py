"""`POST /v1/responses`."""

from gateway.api.pipeline import generate
from gateway.api.responses import codex
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.writer import ResponsesWriter
from gateway.errors import PromptTooLong
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services


async def responses(services: Services, model: Model, exchange: Exchange) -> Response:
    kind = codex.request_kind(exchange)
    limit = codex.max_tokens_to_summarize(model.limits) if kind == "compaction" else None
    try:
        prompt, generation = await generate(
            services, model, exchange, ResponsesRequest, max_prompt_tokens=limit
        )
    except PromptTooLong as error:
        # A request to compact that is itself too long needs the 400: Codex drops an item and tries again.
        if kind == "turn" and (answer := await codex.ask_to_compact(exchange, error, model.name)):
            return answer
        raise
    request = prompt.request
    tools = {model.template.tool_name(tool): tool for tool in prompt.setup.tools}
    compacts = kind == "turn" and await codex.should_compact_if_cut(
        exchange, generation, model.limits.context_length, is_next_turn=prompt.is_next_turn
    )
    writer_class = codex.CompactingWriter if compacts else codex.CodexWriter if kind else ResponsesWriter
    writer = writer_class(generation, model.name, tools, request.echo())
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))
