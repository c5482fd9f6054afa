"""Probes, metrics and the model list."""

from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST

from gateway.errors import NotFound, Unavailable
from gateway.http.exchange import BufferedResponse, Exchange, Response, to_json
from gateway.services import Services


async def health(services: Services, exchange: Exchange) -> Response:
    return BufferedResponse(b'{"status":"ok"}')


async def ready(services: Services, exchange: Exchange) -> Response:
    if services.draining:
        raise Unavailable("the gateway is shutting down")
    if not services.model.fleet.ready:
        raise Unavailable(services.model.fleet.why_unready())
    return BufferedResponse(b'{"status":"ready"}')


async def metrics(services: Services, exchange: Exchange) -> Response:
    services.update_gauges()
    return BufferedResponse(services.metrics.exposition(), CONTENT_TYPE_LATEST.encode())


async def models(services: Services, exchange: Exchange) -> Response:
    return BufferedResponse(to_json({"object": "list", "data": [_model(services)], "has_more": False}))


async def model(services: Services, exchange: Exchange) -> Response:
    """Any name is this model, as it is in a request."""
    return BufferedResponse(to_json(_model(services)))


async def not_found(services: Services, exchange: Exchange) -> Response:
    raise NotFound(
        "no such route; OpenAI clients need a base URL that ends in /v1, and Anthropic's one that does not"
    )


def _model(services: Services) -> dict[str, Any]:
    """With the keys of both OpenAI's and Anthropic's clients."""
    return {
        "id": services.model.name,
        "object": "model",
        "created": services.started_at,
        "owned_by": "forebay",
        "max_model_len": services.model.limits.context_length,
        "type": "model",
        "display_name": services.model.name,
        "created_at": datetime.fromtimestamp(services.started_at, UTC),
    }
