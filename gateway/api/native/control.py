"""The native routes that act on schedulers or describe them."""

from typing import Any

import msgspec
from starlette.responses import PlainTextResponse

from gateway.api.status.stopping import stop_key, stop_request
from gateway.api.token_lists import read_request
from gateway.errors import Forbidden, InvalidRequest, NotFound
from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.model import Model
from gateway.services import Services
from gateway.version import VERSION
from scheduler_bridge.client.link import Link


class AbortRequest(msgspec.Struct):
    rid: str | None = None
    abort_all: bool = False
    key: str | None = None
    id: str | None = None


_decode_abort = msgspec.json.Decoder(AbortRequest).decode


async def abort_request(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode_abort, exchange)
    if (request.key is not None) + (request.id is not None) + bool(request.rid or request.abort_all) > 1:
        raise InvalidRequest("key, id, rid and abort_all: give only one")
    if request.key is not None:
        aborted = await stop_key(services, exchange, request.key)
    elif request.id is not None:
        aborted = await stop_request(services, exchange, request.id)
    else:
        aborted = await _abort_own(services, exchange, request)
    return JsonResponse({"aborted": aborted})


async def _abort_own(services: Services, exchange: Exchange, request: AbortRequest) -> int:
    """The schedulers look the rid up, because the request may have come through another worker."""
    if not request.abort_all and not 0 < len(request.rid or "") <= 256:
        raise InvalidRequest(
            "rid: needs 1 to 256 characters; or set abort_all to end all of your own requests"
        )
    label = None if request.abort_all else request.rid
    aborted: int = sum(await services.models.call("abort", owner=exchange.key.name, label=label))
    if label and not aborted:
        raise NotFound("rid: none of your running requests has it")
    return aborted


async def flush_cache(services: Services, model: Model, exchange: Exchange) -> Response:
    if not exchange.key.admin:
        raise Forbidden("only an admin key may flush the cache")
    if not all(await services.models.call("flush_cache")):
        raise InvalidRequest(
            "the cache was not flushed, because requests are running; try again when they end"
        )
    return PlainTextResponse("Cache flushed.\n")


async def model_info(services: Services, model: Model, exchange: Exchange) -> Response:
    config = model.files.config
    return JsonResponse(
        {
            **_names(model),
            "is_generation": True,
            "model_type": config.get("model_type"),
            "architectures": config.get("architectures"),
            "vocab_size": model.limits.vocab_size,
        }
    )


async def server_info(services: Services, model: Model, exchange: Exchange) -> Response:
    info = model.fleet.info
    return JsonResponse(
        {
            **_names(model),
            "version": VERSION,
            "tokenizer_backend": model.encoder.path,
            "max_req_input_len": model.limits.max_prompt_tokens,
            "engine": info and info.engine,
            "cuda_graph_prefill_max_context": info and info.graph_max_context,
            "schedulers": [_scheduler(link) for link in model.fleet.links],
        }
    )


def _names(model: Model) -> dict[str, Any]:
    return {
        "model_path": model.settings.model,
        "tokenizer_path": model.settings.model,
        "served_model_name": model.name,
        "dialect": model.template.name,
        "context_length": model.limits.context_length,
    }


def _scheduler(link: Link) -> dict[str, Any]:
    if link.welcome is None:
        return {"address": link.address, "state": "down", "problem": link.problem}
    facts = msgspec.structs.asdict(link.welcome.info)
    return {
        "address": link.address,
        "state": link.state,
        **({"problem": link.left_out} if link.left_out else {}),
        "instance": link.welcome.instance,
        **facts.pop("details"),
        **facts,
        **msgspec.structs.asdict(link.welcome.limits),
        "running_requests": link.load.running_requests,
        "queued_requests": link.load.queued_requests,
        "queued_tokens": link.load.queued_tokens,
        **msgspec.structs.asdict(link.load.stats),
    }
