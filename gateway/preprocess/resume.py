"""Finding the beginning of a body that need not be read again, and keeping the body for the next turn."""

from gateway.conversation.request import ConversationRequest
from gateway.history import resuming
from gateway.history.lookup import HistoryLookup, RawBody
from gateway.history.reading import R
from gateway.history.spans import guess_start
from gateway.observe.record import Record
from gateway.preprocess.preprocessor import Preprocessor
from gateway.preprocess.tokenize import TokenizedPrompt

MIN_REMEMBERED_BYTES = 8 * 1024  # a smaller body is read faster than it is looked up


def resume(
    preprocessor: Preprocessor, kind: type[ConversationRequest], body: bytes, owner: str
) -> HistoryLookup | None:
    """None for a body that is neither looked up nor kept. `owner` is the name of the request's key."""
    if not preprocessor.resumes or len(body) < MIN_REMEMBERED_BYTES:
        return None
    # With the encoder's path, so that ids from one that has failed a check are never found again.
    scope = f"{kind.__name__} {preprocessor.encoder.path} {owner}"
    start = guess_start(body, kind.items_field)
    raw = None if start is None else RawBody(body, start, scope)
    return HistoryLookup(
        scope, raw, resuming.find(preprocessor.history, raw) if raw else None, preprocessor.history.heads
    )


def remember(preprocessor: Preprocessor, prompt: TokenizedPrompt[R], record: Record) -> None:
    """Keep a prompt for the next turn, and record it if it does not extend its conversation's last one."""
    notes, tokens = prompt.notes, prompt.tokens
    if (lookup := notes.parsed.lookup) is None:
        return
    if head := notes.new_head:
        head_ids = tokens.ids[: tokens.control_offsets[head.controls]]
        preprocessor.history.heads.add_ids(lookup.scope, head.source, head_ids)
    if lookup.raw:
        prompt.cached, record.divergence, record.changed_reply_tokens = resuming.remember(
            preprocessor.history, lookup.raw, notes, tokens, lookup.resumption
        )
