"""What the history knows of a body before it is parsed."""

from typing import NamedTuple

from gateway.history.cache import CachedRequest, ResumePoint
from gateway.history.heads import Heads


class RawBody(NamedTuple):
    """A request body that has not been parsed yet."""

    body: bytes
    start: int  # where its first message seems to be
    scope: str  # the key, the API and the tokenizer's path; only a request of the same scope is found


class Resumption(NamedTuple):
    """The resume point of a cached request from which a body goes on."""

    cached: CachedRequest
    point_index: int  # into `cached.resume_points`
    skipped_bytes: int  # how many bytes of messages are left out

    @property
    def point(self) -> ResumePoint:
        return self.cached.resume_points[self.point_index]


class HistoryLookup(NamedTuple):
    """What the history cache holds for a body, and so what need not be read again."""

    scope: str
    raw: RawBody | None  # None for a body with no array of messages
    resumption: Resumption | None  # None if no cached request matches
    heads: Heads | None  # where its system text and tools may be found

    def skipping_less(self) -> "HistoryLookup":
        """For a retry after a shortcut failed: give up the resume point first, and then the heads."""
        return self._replace(resumption=None) if self.resumption else self._replace(heads=None)
