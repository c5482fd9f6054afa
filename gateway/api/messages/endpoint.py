"""`POST /v1/messages` and `/v1/messages/count_tokens`."""

from gateway.api.messages.request import MessagesRequest
from gateway.api.messages.writer import MessagesWriter
from gateway.api.pipeline import compile_to_generate, compile_to_inspect, new_generation
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import BufferedResponse, Exchange, Response, to_json
from gateway.services import Services


async def messages(services: Services, exchange: Exchange) -> Response:
    compiled = await compile_to_generate(services, exchange, MessagesRequest)
    generation = await new_generation(services, exchange, compiled)
    writer = MessagesWriter(generation, services.model_name)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(compiled.request.stream))


async def count_tokens(services: Services, exchange: Exchange) -> Response:
    compiled = await compile_to_inspect(services, exchange, MessagesRequest)
    return BufferedResponse(to_json({"input_tokens": len(compiled.ids)}))
