"""Every route of the gateway."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from starlette.routing import compile_path
from starlette.types import Scope

from gateway.api import openai, operations
from gateway.api.chat.endpoint import chat
from gateway.api.chat.request import ChatRequest
from gateway.api.completions import complete
from gateway.api.deepseek import balance, usual_path
from gateway.api.messages.endpoint import count_tokens, messages
from gateway.api.messages.request import MessagesRequest
from gateway.api.messages.writer import error_body as messages_error
from gateway.api.native import control, tokenize
from gateway.api.native.generate import generate
from gateway.api.responses.catalog import catalog
from gateway.api.responses.counting import input_tokens
from gateway.api.responses.endpoint import responses
from gateway.api.responses.references import with_stored_items
from gateway.api.responses.request import ResponsesRequest
from gateway.api.responses.storing import stored_response
from gateway.api.showing import show_prompt
from gateway.api.status import files, overview, reports
from gateway.errors import RequestError
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services

GET, POST = ("GET", "HEAD"), ("POST",)


class Route(NamedTuple):
    endpoint: Callable[[Services, Model, Exchange], Awaitable[Response]]
    methods: tuple[str, ...] = POST
    generates: bool = False  # if so, a full scheduler refuses it before its body is read
    error_body: Callable[[RequestError], object] = openai.error_body
    is_probe: bool = False  # if so, it needs no key, and is neither logged nor counted
    is_polled: bool = False  # if so, it is logged only when it fails
    is_counted: bool = True  # if not, the metrics count it only when it fails


# An open status page asks every two seconds. Counted, that would dilute every alert on a share of requests.
_page_poll = partial(Route, methods=GET, is_polled=True, is_counted=False)

ROUTES = {
    "/v1/chat/completions": Route(chat, generates=True),
    "/v1/chat/completions/render": Route(partial(show_prompt, ChatRequest)),
    "/v1/responses": Route(responses, generates=True),
    "/v1/responses/render": Route(with_stored_items(partial(show_prompt, ResponsesRequest))),
    "/v1/responses/input_tokens": Route(with_stored_items(input_tokens)),
    "/v1/messages": Route(messages, generates=True, error_body=messages_error),
    "/v1/messages/count_tokens": Route(count_tokens, error_body=messages_error),
    "/v1/messages/render": Route(partial(show_prompt, MessagesRequest), error_body=messages_error),
    "/v1/completions": Route(complete, generates=True),
    "/v1/models": Route(operations.list_models, GET),
    "/codex/models": Route(catalog, GET),
    "/v1/user/balance": Route(balance, GET),
    "/generate": Route(generate, ("POST", "PUT"), generates=True),
    "/abort_request": Route(control.abort_request),
    "/flush_cache": Route(control.flush_cache, ("GET", "POST")),
    "/server_info": Route(control.server_info, GET),
    "/model_info": Route(control.model_info, GET),
    "/tokenize": Route(tokenize.tokenize),
    "/detokenize": Route(tokenize.detokenize),
    "/health": Route(operations.health, GET, is_probe=True),
    "/ready": Route(operations.ready, GET, is_probe=True),
    "/metrics": Route(operations.metrics, GET, is_polled=True),
    "/requests": _page_poll(reports.requests),
    "/usage": _page_poll(reports.usage),
    "/status": _page_poll(overview.status),
    "/status/hour": _page_poll(overview.last_hour),
    "/status/agents": _page_poll(overview.agents),
    **dict.fromkeys(files.FILES, Route(files.page_file, GET, is_probe=True)),
}
# Other names that SGLang has for the same.
ROUTES |= {
    "/get_server_info": ROUTES["/server_info"],
    "/get_model_info": ROUTES["/model_info"],
    "/v1/tokenize": ROUTES["/tokenize"],
    "/v1/detokenize": ROUTES["/detokenize"],
    "/health_generate": ROUTES["/ready"],
}
UNKNOWN = Route(operations.not_found, methods=())
# Routes with a parameter. A model's name may hold slashes, and a response's id always begins alike.
PATTERNS = {
    "/v1/models/{model}": (compile_path("/v1/models/{model:path}")[0], Route(operations.get_model, GET)),
    "/v1/responses/{id}": (
        compile_path("/v1/responses/resp_{name}")[0],
        Route(stored_response, (*GET, "DELETE")),
    ),
}


def find_route(scope: Scope) -> tuple[str, Route]:
    """The route's name in logs and metrics, and the route. Sets the scope's `path_params`, if it has any."""
    path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/") or "/"
    if route := ROUTES.get(path) or ROUTES.get(path := usual_path(path)):
        return path, route
    for name, (pattern, route) in PATTERNS.items():
        if found := pattern.match(path):
            scope["path_params"] = found.groupdict()
            return name, route
    return "other", UNKNOWN
