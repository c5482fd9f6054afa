"""`POST /v1/chat/completions`."""

from gateway.api.chat.request import ChatRequest
from gateway.api.chat.writer import ChatWriter
from gateway.api.pipeline import generate
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services


async def chat(services: Services, model: Model, exchange: Exchange) -> Response:
    prompt, generation = await generate(services, model, exchange, ChatRequest)
    request = prompt.request
    writer = ChatWriter(generation, model.vocabulary, model.name, request.stream_options)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))
