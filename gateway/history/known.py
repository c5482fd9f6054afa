"""What the history knows of a body before it is parsed."""

from typing import NamedTuple

from gateway.history.cache import CachedRequest
from gateway.history.heads import Heads


class Sent(NamedTuple):
    """A body, as the history sees it."""

    body: bytes
    start: int  # where its first message seems to be
    scope: str  # the key, the API and the tokenizer's path; only a request of the same scope is found


class Resumption(NamedTuple):
    entry: CachedRequest
    mark: int  # an index into its resume points
    cut: int  # how many bytes of messages are left out


class Known(NamedTuple):
    scope: str
    sent: Sent | None  # None for a body with no array of messages
    at: Resumption | None  # where the body goes on from its conversation's last one
    heads: Heads | None  # where its system text and tools may be found

    def skipping_less(self) -> "Known":
        """For another try, after a doubt about what was skipped."""
        return self._replace(at=None) if self.at else self._replace(heads=None)
