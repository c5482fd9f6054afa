"""A rendered prompt to ids, put after the ids that were known.

Skipping a known beginning must change nothing, not even an error's wording. So on any doubt or error the
body is parsed and rendered again, skipping less. The shadow check compares samples with a plain read.
"""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Generic

import numpy as np
from msgspec import Struct

from gateway.conversation.turns import Setup
from gateway.errors import RequestError
from gateway.history.cache import CachedRequest
from gateway.history.reading import Parsed, R, RenderNotes
from gateway.history.resuming import PromptTokens
from gateway.images.fates import shown_images
from gateway.observe.record import Record
from gateway.preprocess import images
from gateway.preprocess.parse import parse
from gateway.preprocess.preprocessor import Preprocessor
from gateway.preprocess.render import CannotResume, HasImages, Rendering, render, render_plainly
from gateway.threads import INLINE_BYTES, by_size
from gateway.tokens.encoder import Encoded
from gateway.tokens.parallel import max_counted_chars
from gateway.tokens.segments import Segments
from scheduler_bridge.prompt_buffer import PromptBuffer
from scheduler_bridge.protocol import Ids, PromptImage

MIN_PARTED_BYTES = INLINE_BYTES  # a smaller body is rendered on the loop


class TokenizedPrompt(Struct, Generic[R]):
    """A request with its prompt's ids, ready to be checked and submitted."""

    request: R  # if resumed, it lacks the known messages
    setup: Setup
    ids: Ids
    notes: RenderNotes[R]
    tokens: PromptTokens
    is_next_turn: bool  # it was resumed at an earlier reply
    # The number of the `PromptBuffer` that holds `ids`, if this turn extended the previous turn's buffer.
    buffer_number: int | None
    images: tuple[PromptImage, ...] = ()  # those that the model is shown, whose stand-ins are in `ids`
    cached: CachedRequest | None = None  # once it has been remembered


async def tokenize(
    preprocessor: Preprocessor, rendering: Rendering[R], record: Record, limit: int, owner: str = ""
) -> TokenizedPrompt[R]:
    """Raises `PromptTooLong` past `limit` tokens. `owner` is the name of the request's key."""
    parsed, resumption = rendering.parsed, rendering.resumption
    try:
        encoded = await _encode(preprocessor, rendering, record, limit, owner)
        tokens = _after_known_ids(preprocessor, rendering, encoded, limit)
    except (RequestError, CannotResume):
        if not (parsed.lookup and rendering.skips_a_beginning):
            raise
        parsed = await parse(preprocessor, type(parsed.request), parsed.body, parsed.lookup.skipping_less())
    else:
        record.unknown_types = [*parsed.request.unknown_types]
        if rendering.skips_a_beginning:
            record.resumed = True
            preprocessor.shadow.offer(
                "history",
                partial(_equals_plain, preprocessor, parsed, tokens.ids, owner),
                preprocessor.stop_resuming,
            )
        has_grown = resumption is not None and tokens.buffer is resumption.cached.buffer
        number = tokens.buffer.number if tokens.buffer and has_grown else None
        prompt = TokenizedPrompt(
            parsed.request, parsed.setup, tokens.ids, rendering.notes, tokens, resumption is not None, number
        )
        if parsed.request.images.sent or (resumption and resumption.cached.fates):
            rendering.notes.fates = fates = images.all_fates(rendering)
            prompt.images = shown_images(fates)
            record.images = dict(Counter([each.outcome for each in fates]))
        return prompt
    return await tokenize(preprocessor, render(preprocessor, parsed), record, limit, owner)


async def _encode(
    preprocessor: Preprocessor, rendering: Rendering[R], record: Record, limit: int, owner: str
) -> Encoded:
    size = len(rendering.parsed.source)
    is_long = size >= MIN_PARTED_BYTES and size <= max_counted_chars(limit) and not rendering.resumption
    if is_long and preprocessor.resumable:
        record.lap("render")
        encoded = None
        with suppress(HasImages):
            encoded = await preprocessor.encoder.encode_parts(
                rendering.parts(preprocessor.resumable), limit=limit
            )
        if encoded:
            record.lap("tokenize")
            record.recharge(rendering.rendering_s * 1000, source="tokenize", target="render")  # they overlap
            return encoded
    content = await by_size(size, rendering.whole)
    record.lap("render")
    if rendering.parsed.request.images.has_marks:
        assert isinstance(content, Segments)
        return await images.encode_with_images(preprocessor, rendering, content, record, limit, owner)
    encoded = await preprocessor.encoder.encode(content, limit=limit)
    record.lap("tokenize")
    return encoded


def _after_known_ids(
    preprocessor: Preprocessor, rendering: Rendering[R], new: Encoded, limit: int
) -> PromptTokens:
    known_ids, resumption = rendering.notes.known_ids, rendering.resumption
    if known_ids is None:
        if new.awaits_check:
            preprocessor.encoder.offer_check(
                lambda: _read_plainly(preprocessor, rendering.parsed)[1], new.ids
            )
        return PromptTokens(new.ids, new.control_offsets)
    # The limits on length and on unbroken text count the known ids too, so only a whole read can apply them.
    if len(known_ids) + len(new.ids) > limit or new.has_unbroken_runs:
        raise CannotResume
    if resumption is None:
        joined = np.concatenate([known_ids, new.ids])
        joined.flags.writeable = False
        return PromptTokens(joined, new.control_offsets)
    buffer = resumption.cached.buffer
    if buffer is None or (ids := buffer.extend(len(known_ids), new.ids)) is None:
        buffer = PromptBuffer(known_ids, new.ids)
        ids = buffer.first
    return PromptTokens(ids, new.control_offsets, buffer)


def _read_plainly(preprocessor: Preprocessor, parsed: Parsed[R]) -> tuple[Parsed[R], Segments]:
    plain, prompt = render_plainly(preprocessor, type(parsed.request), parsed.body, parsed.setup.max_images)
    assert isinstance(prompt.content, Segments)
    return plain, prompt.content


def _equals_plain(preprocessor: Preprocessor, parsed: Parsed[R], ids: Ids, owner: str) -> bool:
    try:
        plain, segments = _read_plainly(preprocessor, parsed)
        if plain.request.images.has_marks:
            return np.array_equal(images.encode_now(preprocessor, plain, segments, owner), ids)
        return np.array_equal(preprocessor.encoder.encode_now(segments), ids)
    except RequestError:
        return False
