"""`POST /v1/chat/completions`."""

from gateway.api.chat.request import ChatRequest
from gateway.api.chat.writer import ChatWriter
from gateway.api.pipeline import compile_to_generate, new_generation
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.services import Services


async def chat(services: Services, exchange: Exchange) -> Response:
    compiled = await compile_to_generate(services, exchange, ChatRequest)
    request = compiled.request
    generation = await new_generation(services, exchange, compiled)
    writer = ChatWriter(generation, services.vocabulary, services.model_name, request.stream_options)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))
