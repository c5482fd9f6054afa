"""Why a request is refused or fails. Each API writes these in its own shape."""

import math
import time

_NO_RETRY = ((b"x-should-retry", b"false"),)  # the official clients and Claude Code obey it


class RequestError(Exception):
    """The message is short, names the field and the limit, and never repeats much of the input."""

    status = 500
    code = "server_error"  # also the `cause` label of the refusals metric
    param: str | None = None  # the field at fault, where clients look for it
    retry_after_s: int | None = None
    headers: tuple[tuple[bytes, bytes], ...] = ()


class InvalidRequest(RequestError):
    status = 400
    code = "invalid_request"


class UnsupportedField(InvalidRequest):
    """A field that asks for something the gateway cannot do. Ignoring it would mislead the client."""

    def __init__(self, field: str, advice: str = "") -> None:
        super().__init__(f"{field}: not supported; {advice}" if advice else f"{field}: not supported")


class PromptTooLong(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, tokens: int, maximum: int) -> None:
        # Agents compact their history when they read exactly this wording.
        super().__init__(f"prompt is too long: {tokens} tokens > {maximum} maximum")
        self.tokens = tokens
        self.maximum = maximum


class PreviousResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"  # on which clients send their whole history

    def __init__(self, param: str, id: str) -> None:
        super().__init__(
            f"{param}: {excerpt(id, 50)} is not stored ({self.code}); send the whole conversation in `input`"
        )
        self.param = param


class Unauthorized(RequestError):
    status = 401
    code = "invalid_api_key"


class Forbidden(RequestError):
    status = 403
    code = "forbidden"


class RequestStopped(Forbidden):
    code = "request_stopped"
    headers = _NO_RETRY

    def __init__(self, pause_s: int | None = None) -> None:
        pause = f"; its conversation can go on {pause_s} s after that" if pause_s else ""
        super().__init__(f"an admin or the key's owner stopped the request{pause}")


class NotFound(RequestError):
    status = 404
    code = "not_found"


class MethodNotAllowed(RequestError):
    status = 405
    code = "method_not_allowed"


class BodyTimeout(RequestError):
    status = 408
    code = "body_timeout"


class BodyTooLarge(RequestError):
    status = 413
    code = "request_too_large"


class TooManyRequests(RequestError):
    status = 429
    code = "rate_limit_exceeded"
    retry_after_s = 1


class QuotaExceeded(RequestError):
    """It has no `Retry-After`, because opencode would sleep that long and show nothing."""

    status = 429
    code = "quota_exceeded"
    headers = _NO_RETRY

    def __init__(self, tokens_per_day: int, now: float, resets_at: int) -> None:
        hours, minutes = divmod(math.ceil((resets_at - now) / 60), 60)
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(resets_at))
        super().__init__(
            f"this key has used its {tokens_per_day:,} tokens for today (tokens_per_day); "
            f"the quota resets at {when}, in {hours} h {minutes} min"
        )
        self.resets_at = resets_at


class Overloaded(RequestError):
    status = 503
    code = "overloaded"
    retry_after_s = 1


class Unavailable(RequestError):
    """No scheduler is ready, or the one that held the request failed. Trying again may work."""

    status = 503
    code = "unavailable"
    retry_after_s = 2


class UnfinishedCall(Unavailable):
    code = "unfinished_call"
    retry_after_s = 1

    def __init__(self) -> None:
        super().__init__("the model's reply ended in the middle of a tool call; try again")


class EmptyReply(Unavailable):
    code = "empty_reply"
    retry_after_s = 1

    def __init__(self) -> None:
        super().__init__("the model ended its reply twice with no text and no tool call; try again")


def excerpt(value: object, limit: int = 40) -> str:
    """Quote a client's value in a message, however long it is."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."
