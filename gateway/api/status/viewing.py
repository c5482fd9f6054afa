"""What the routes behind the status page have in common."""

from starlette.requests import Request

from gateway.http.exchange import BufferedResponse, Exchange, to_json


def visible_key(exchange: Exchange) -> str | None:
    """The name of the only key that the caller may see and stop. None for an admin, who may all."""
    return None if exchange.key.admin else exchange.key.name


def query(exchange: Exchange, name: str) -> str:
    return Request(exchange.scope).query_params.get(name, "")


def private_json(value: object) -> BufferedResponse:
    """A cache on the way does not know that `x-api-key` decides what the answer holds."""
    return BufferedResponse(to_json(value), headers=((b"cache-control", b"no-store"),))
