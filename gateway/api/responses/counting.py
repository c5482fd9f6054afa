"""`POST /v1/responses/input_tokens`."""

from gateway.api.pipeline import prompt_ids
from gateway.api.responses.request import ResponsesRequest
from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.model import Model
from gateway.services import Services


async def input_tokens(services: Services, model: Model, exchange: Exchange) -> Response:
    ids = await prompt_ids(model, exchange, ResponsesRequest)
    return JsonResponse({"object": "response.input_tokens", "input_tokens": len(ids)})
