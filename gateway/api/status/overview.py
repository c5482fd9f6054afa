"""The routes that only the page uses. Their answers change with it."""

import time

from gateway.agent_settings import AGENTS, NO_KEY, Listed, advice, gateway_for
from gateway.api.status.viewing import private_json, query, visible_key
from gateway.errors import InvalidRequest
from gateway.http.exchange import Exchange, Response
from gateway.json_types import JsonObject
from gateway.model import Model
from gateway.services import Services
from gateway.version import VERSION
from scheduler_bridge.capacity import why_full
from scheduler_bridge.client.link import Link

MAX_URL_CHARS = 2000
KEY_PLACEHOLDER = "YOUR_KEY"  # the page knows the key, so no answer need hold it


async def status(services: Services, _: Model, exchange: Exchange) -> Response:
    key = exchange.key
    return private_json(
        {
            "time": time.time(),
            "version": VERSION,
            "started_at": services.started_at,
            "viewer": {"name": key.name, "admin": key.admin, "has_key": services.keys.required},
            "draining": services.draining,
            "problems": services.state.problems(),
            "models": [
                {
                    "name": model.name,
                    "explains_losses": model.preprocessor.resumes,
                    "is_full": bool(model.fleet.ready) and all(map(_is_full, model.fleet.ready)),
                    "schedulers": [_scheduler(link) for link in model.fleet.links],
                }
                for model in services.models
            ],
        }
    )


async def last_hour(services: Services, _: Model, exchange: Exchange) -> Response:
    return private_json(await services.ledger.last_hour(visible_key(exchange)))


async def agents(services: Services, _: Model, exchange: Exchange) -> Response:
    """Each agent's settings for each model. Only the browser knows the `url` at which users reach us."""
    if not 0 < len(url := query(exchange, "url")) <= MAX_URL_CHARS:
        raise InvalidRequest(f"url: needs 1 to {MAX_URL_CHARS} characters")
    key = KEY_PLACEHOLDER if services.keys.required else NO_KEY
    models = [
        Listed(model.name, model.limits.context_length, model.aliases, model.input_modalities)
        for model in services.models
    ]
    gateways = [gateway_for(url, key, model, models) for model in models]
    return private_json(
        [
            {
                "name": name,
                "model": each.model,
                "advice": advice(agent, each),
                "settings": agent.settings(each),
            }
            for each in gateways
            for name, agent in AGENTS.items()
        ]
    )


def _is_full(link: Link) -> bool:
    """Whether it would refuse the key that has the most in its queue."""
    assert link.welcome
    return any(why_full(link.welcome.limits, link.load, owner, 1) for owner in link.load.queued or [""])


def _scheduler(link: Link) -> JsonObject:
    if link.welcome is None:
        return {"address": link.address, "state": "down", "problem": link.problem}
    limits, load = link.welcome.limits, link.load
    return {
        "address": link.address,
        "state": link.state,
        "problem": link.left_out,
        "engine": link.welcome.info.engine,
        "running_requests": load.running_requests,
        "max_running_requests": limits.max_running_requests,
        "queued_requests": load.queued_requests,
        "max_queued_requests": limits.max_queued_requests,
        "cache_waiting_requests": load.held_requests or 0,
        "cache_used_tokens": load.stats.cache_used_tokens,
        "cache_capacity_tokens": load.stats.cache_capacity_tokens,
    }
