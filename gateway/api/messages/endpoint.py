"""`POST /v1/messages` and `/v1/messages/count_tokens`."""

from gateway.api.messages.request import MessagesRequest
from gateway.api.messages.writer import MessagesWriter
from gateway.api.pipeline import generate, prompt_ids
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import BufferedResponse, Exchange, Response, to_json
from gateway.services import Services


async def messages(services: Services, exchange: Exchange) -> Response:
    prompt, generation = await generate(services, exchange, MessagesRequest)
    writer = MessagesWriter(generation, services.model.name)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(prompt.request.stream))


async def count_tokens(services: Services, exchange: Exchange) -> Response:
    ids = await prompt_ids(services, exchange, MessagesRequest)
    return BufferedResponse(to_json({"input_tokens": len(ids)}))
