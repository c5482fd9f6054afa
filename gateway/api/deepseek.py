"""What clients that were written for DeepSeek's own API expect, beyond OpenAI's and Anthropic's routes."""

import re

from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.model import Model
from gateway.services import Services

_BASE = re.compile(r"(?:/beta|/anthropic)?(?:/v1)?(?=/)")


def usual_path(path: str) -> str:
    """DeepSeek serves the routes of `/v1` without that prefix too, and under `/beta` and `/anthropic`."""
    base = _BASE.match(path)
    return f"/v1{path[base.end() :]}" if base else path


async def balance(services: Services, model: Model, exchange: Exchange) -> Response:
    """Clients test a key with this. Nothing is charged here."""
    return JsonResponse(b'{"is_available":true,"balance_infos":[]}')
