"""What the routes behind the status page have in common."""

from gateway.http.exchange import Exchange, JsonResponse


def visible_key(exchange: Exchange) -> str | None:
    """The name of the only key that the caller may see and stop. None for an admin, who may all."""
    return None if exchange.key.admin else exchange.key.name


def query(exchange: Exchange, name: str) -> str:
    return exchange.request.query_params.get(name, "")


def private_json(value: object) -> JsonResponse:
    """A cache on the way does not know that `x-api-key` decides what the answer holds."""
    return JsonResponse(value, headers={"cache-control": "no-store"})
