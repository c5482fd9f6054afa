"""`POST /v1/responses`."""

from gateway.api.pipeline import compile_to_generate, new_generation
from gateway.api.responses import codex
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.writer import ResponsesWriter
from gateway.errors import PromptTooLong
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.services import Services


async def responses(services: Services, exchange: Exchange) -> Response:
    kind = codex.request_kind(exchange)
    try:
        compiled = await compile_to_generate(services, exchange, ResponsesRequest)
        if kind == "compaction":
            codex.check_room_for_summary(len(compiled.ids), services.context_length)
        generation = await new_generation(services, exchange, compiled)
    except PromptTooLong as error:
        # A request to compact that is itself too long needs the 400: Codex drops an item and tries again.
        if kind == "turn" and (answer := await codex.ask_to_compact(exchange, error, services.model_name)):
            return answer
        raise
    request = compiled.request
    tools = {services.template.tool_name(tool): tool for tool in compiled.setup.tools}
    compacts = kind == "turn" and await codex.should_compact_if_cut(
        exchange, generation, services.context_length, is_next_turn=compiled.is_next_turn
    )
    writer_class = codex.CompactingWriter if compacts else codex.CodexWriter if kind else ResponsesWriter
    writer = writer_class(generation, services.model_name, tools, request.echo())
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))
