"""`POST /v1/messages` and `/v1/messages/count_tokens`."""

from gateway.api.messages.request import MessagesRequest
from gateway.api.messages.web_search import answer_search
from gateway.api.messages.writer import MessagesWriter
from gateway.api.pipeline import generate, prompt_ids
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.model import Model
from gateway.services import Services


async def messages(services: Services, model: Model, exchange: Exchange) -> Response:
    if answer := answer_search(exchange, model.name):
        return answer
    prompt, generation = await generate(services, model, exchange, MessagesRequest)
    writer = MessagesWriter(generation, model.name)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(prompt.request.stream))


async def count_tokens(services: Services, model: Model, exchange: Exchange) -> Response:
    ids = await prompt_ids(model, exchange, MessagesRequest)
    return JsonResponse({"input_tokens": len(ids)})
