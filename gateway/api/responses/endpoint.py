"""`POST /v1/responses`."""

from gateway.api.conversation import compile_to_generate, new_generation
from gateway.api.responses.codex import ask_to_compact
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.writer import ResponsesWriter
from gateway.errors import PromptTooLong
from gateway.generation.reply import Reply
from gateway.http.exchange import Exchange, Response
from gateway.services import Services


async def responses(services: Services, exchange: Exchange) -> Response:
    try:
        compiled = await compile_to_generate(services, exchange, ResponsesRequest)
        generation = new_generation(services, exchange, compiled)
    except PromptTooLong as error:
        if answer := await ask_to_compact(exchange, error, services.model_name):
            return answer
        raise
    request = compiled.request
    tools = {services.template.tool_name(tool): tool for tool in compiled.setup.tools}
    writer = ResponsesWriter(generation, services.model_name, tools, request.echo())
    return Reply(generation, writer, services.settings, stream=bool(request.stream))
