"""`POST /v1/responses`."""

from gateway.api.pipeline import generate
from gateway.api.responses import codex
from gateway.api.responses.echo import echo
from gateway.api.responses.envelope import ResponseEnvelope
from gateway.api.responses.options import RefersToStored
from gateway.api.responses.references import fill_in
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.storing import Storing
from gateway.api.responses.writer import ResponsesWriter
from gateway.errors import PromptTooLong
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services


async def responses(services: Services, model: Model, exchange: Exchange) -> Response:
    try:
        return await _respond(services, model, exchange, None)
    except RefersToStored:
        pass
    return await _respond(services, model, exchange, await fill_in(services, exchange))


async def _respond(services: Services, model: Model, exchange: Exchange, previous_id: str | None) -> Response:
    kind = codex.request_kind(exchange)
    summarizes = kind == "compaction"
    limit = codex.max_tokens_to_summarize(model.limits) if summarizes else None
    try:
        # After a history full of calls, a model may write one more in place of the summary.
        prompt, generation = await generate(
            services, model, exchange, ResponsesRequest, max_prompt_tokens=limit, forbids_calls=summarizes
        )
    except PromptTooLong as error:
        # A request to compact that is itself too long needs the 400: Codex drops an item and tries again.
        if kind == "turn" and (answer := await codex.ask_to_compact(exchange, error, model.name)):
            return answer
        raise
    request, store = prompt.request, services.responses
    response = echo(model.name, request, prompt.setup, generation.choices[0].request.sampling)
    response.previous_response_id = previous_id
    envelope, storing = ResponseEnvelope(generation.id, response), None
    exchange.record.reply_id = response.id
    if request.store is not False and store and len(exchange.body) < store.max_bytes:
        response.store, storing = True, Storing(store, exchange, prompt.notes.parsed, envelope)

    tools = {model.template.tool_name(tool): tool for tool in prompt.setup.tools}
    compacts = kind == "turn" and await codex.should_compact_if_cut(
        exchange, generation, model.limits.context_length, is_next_turn=prompt.is_next_turn
    )
    writer_class = codex.CompactingWriter if compacts else codex.CodexWriter if kind else ResponsesWriter
    return GeneratedResponse(
        generation,
        writer_class(generation, envelope, tools, request.reasoning_forms(is_stored=response.store)),
        services.settings,
        stream=bool(request.stream),
        headers=codex.HEADERS if kind else (),
        before_end=storing.finish if storing else None,
    )
