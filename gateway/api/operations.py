"""Probes, metrics and the model list."""

from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse

from gateway.errors import NotFound, Unavailable, excerpt
from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.model import Model
from gateway.observe.engines import engine_exposition
from gateway.services import Services

# How vLLM, OpenRouter, Groq, Mistral and Anthropic spell the context length. Clients read one or another.
CONTEXT_KEYS = ("max_model_len", "context_length", "context_window", "max_context_length", "max_input_tokens")


async def health(services: Services, model: Model, exchange: Exchange) -> Response:
    return JsonResponse(b'{"status":"ok"}')


async def ready(services: Services, model: Model, exchange: Exchange) -> Response:
    """Only one model decides, or a side model that is down would take every gateway out of service."""
    if services.draining:
        raise Unavailable("the gateway is shutting down")
    if not model.fleet.ready:
        raise Unavailable(model.fleet.why_unready())
    if not services.models.are_several:
        return JsonResponse(b'{"status":"ready"}')
    states = {
        each.name: "ready" if each.fleet.ready else each.fleet.why_unready() for each in services.models
    }
    return JsonResponse({"status": "ready", "models": states})


async def metrics(services: Services, model: Model, exchange: Exchange) -> Response:
    of_engines = await engine_exposition(link for each in services.models for link in each.fleet.links)
    services.update_gauges()
    return PlainTextResponse(services.metrics.exposition() + of_engines, media_type=CONTENT_TYPE_LATEST)


async def list_models(services: Services, model: Model, exchange: Exchange) -> Response:
    listed = [_describe(services, each) for each in services.models]
    return JsonResponse({"object": "list", "data": listed, "has_more": False})


async def get_model(services: Services, model: Model, exchange: Exchange) -> Response:
    """The model that would answer a request with this name."""
    name = exchange.request.path_params["model"]
    return JsonResponse(_describe(services, services.models.named(name)))


async def not_found(services: Services, model: Model, exchange: Exchange) -> Response:
    path = exchange.scope["path"]
    advice = "; leave /v1 off this client's base URL" if "/v1/v1/" in path else ""
    raise NotFound(f"no such route: {excerpt(path, 100)}{advice}")


def _describe(services: Services, model: Model) -> dict[str, Any]:
    """With the keys of both OpenAI's and Anthropic's clients."""
    return {
        "id": model.name,
        "object": "model",
        "created": services.started_at,
        "owned_by": "forebay",
        **dict.fromkeys(CONTEXT_KEYS, model.limits.context_length),
        "input_modalities": model.input_modalities,
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(services.started_at, UTC),
        **({"aliases": model.aliases} if model.aliases else {}),
    }
