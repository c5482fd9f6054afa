"""`GET /requests` and `GET /usage`."""

import time
from datetime import date

from gateway.api.status.viewing import private_json, query, visible_key
from gateway.errors import InvalidRequest, excerpt
from gateway.http.exchange import Exchange, Response
from gateway.live.states import ask_schedulers
from gateway.model import Model
from gateway.services import Services


async def requests(services: Services, _: Model, exchange: Exchange) -> Response:
    found = await services.live.of_all_workers(visible_key(exchange))
    await ask_schedulers(found, [link for model in services.models for link in model.fleet.links])
    return private_json({"time": time.time(), "requests": found})


async def usage(services: Services, _: Model, exchange: Exchange) -> Response:
    since, until = _day(exchange, "since") or date.min, _day(exchange, "until") or date.max
    visible = visible_key(exchange)
    quotas = {
        key.name: key.tokens_per_day
        for key in services.keys
        if key.tokens_per_day is not None and visible in (None, key.name)
    }
    return private_json(
        {"usage": await services.ledger.days(since, until, visible), "tokens_per_day": quotas}
    )


def _day(exchange: Exchange, name: str) -> date | None:
    text = query(exchange, name)
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise InvalidRequest(f"{name}: {excerpt(text)} is not a day such as 2026-01-31") from None
