"""Why the bridge did not take a request."""

from typing import Literal

Reason = Literal["full", "draining", "invalid", "forgotten", "unavailable"]


class NotAccepted(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Lost(NotAccepted):
    """A scheduler died while it was being offered the request, which may have been the cause."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)
