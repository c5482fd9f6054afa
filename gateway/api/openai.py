"""What OpenAI's routes write alike."""

from typing import Any

from gateway.errors import QuotaExceeded, RequestError
from gateway.generation.generation import Usage
from gateway.http.exchange import to_json

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: dict[str, Any] = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, QuotaExceeded):
        # Codex shows no 429's message, but for this type it tells its user when to come back.
        fields |= {"type": "usage_limit_reached", "resets_at": error.resets_at}
    return {"error": fields}


def event(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def error_event(error: RequestError) -> bytes:
    """Agents retry a stream that ends in exactly this type and code."""
    return (
        event(
            {"error": {"message": str(error), "type": "server_error", "param": None, "code": "server_error"}}
        )
        + DONE
    )


def usage_body(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        # DeepSeek's names for the same.
        "prompt_cache_hit_tokens": usage.cached_tokens,
        "prompt_cache_miss_tokens": usage.prompt_tokens - usage.cached_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
