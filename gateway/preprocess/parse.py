"""A body to a request and its setup: system text, tools and options. Messages are decoded as they render."""

from contextlib import suppress
from functools import partial

from gateway.admission.values import CONVERSATION_LIMIT, count_values
from gateway.errors import RequestError
from gateway.history import resuming
from gateway.history.heads import read_setup
from gateway.history.lookup import HistoryLookup
from gateway.history.reading import Parsed, R, split
from gateway.preprocess.preprocessor import Preprocessor
from gateway.threads import by_size

# Messages are only skipped over here, which costs a fraction of decoding and rendering them.
SKIPPING_SPEEDUP = 4


async def parse(
    preprocessor: Preprocessor, kind: type[R], body: bytes, lookup: HistoryLookup | None
) -> Parsed[R]:
    """Parse the body, less the messages that `lookup` knows. If that fails, parse all of it."""
    if lookup and lookup.resumption:
        parse_rest = partial(resuming.parse_rest, kind, lookup, preprocessor.defaults)
        with suppress(RequestError):
            if parsed := await by_size(
                (len(body) - lookup.resumption.skipped_bytes) // SKIPPING_SPEEDUP, parse_rest
            ):
                return parsed
        lookup = lookup.skipping_less()
    return await by_size(
        len(body) // SKIPPING_SPEEDUP, partial(parse_whole, preprocessor, kind, body, lookup)
    )


def parse_whole(
    preprocessor: Preprocessor, kind: type[R], body: bytes, lookup: HistoryLookup | None = None
) -> Parsed[R]:
    values = count_values(body, CONVERSATION_LIMIT) if len(body) > min(CONVERSATION_LIMIT) else None
    request, source = split(kind, body)
    request.values = values
    if lookup and lookup.heads:
        setup, setup_json = lookup.heads.read_setup(lookup.scope, request, preprocessor.defaults)
    else:
        setup, setup_json = read_setup(request, preprocessor.defaults)
    return Parsed(request, body, source, setup, setup_json, values, lookup)
