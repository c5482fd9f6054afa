"""The extra steps for a prompt whose text has the marks of images. `gateway/images/` does the work."""

from bisect import bisect_left
from collections.abc import Iterator
from operator import attrgetter

from gateway.errors import PromptTooLong
from gateway.history.lookup import Resumption
from gateway.history.reading import Parsed, R
from gateway.images.fates import Fate, Spent, off_the_loop
from gateway.images.placing import PlacedImages
from gateway.observe.record import Record
from gateway.preprocess.preprocessor import Preprocessor
from gateway.preprocess.render import Rendering
from gateway.threads import by_size
from gateway.tokens.encoder import Encoded
from gateway.tokens.segments import Segments
from scheduler_bridge.protocol import Ids


async def encode_with_images(
    preprocessor: Preprocessor,
    rendering: Rendering[R],
    marked: Segments,
    record: Record,
    limit: int,
    owner: str,
) -> Encoded:
    """Also notes the new images' fates. `limit` and the ids count each image at its full length."""
    placed = await place_images(preprocessor, rendering.parsed, marked, owner)
    record.lap("images")
    try:
        encoded = await preprocessor.encoder.encode(placed.segments, limit=limit)
    except PromptTooLong as error:
        raise PromptTooLong(error.tokens + placed.added_tokens, limit) from None
    if (tokens := len(encoded.ids) + placed.added_tokens) > limit:
        raise PromptTooLong(tokens, limit)
    known_ids = rendering.notes.known_ids
    encoded = placed.expand(encoded, 0 if known_ids is None else len(known_ids))
    rendering.notes.fates = placed.fates
    record.lap("tokenize")
    return encoded


async def place_images(
    preprocessor: Preprocessor, parsed: Parsed[R], marked: Segments, owner: str
) -> PlacedImages:
    assert preprocessor.images
    fates, vision = await off_the_loop(_new_fates(preprocessor, parsed, owner)), preprocessor.images.vision
    return await by_size(sum(map(len, marked.runs)), lambda: PlacedImages(marked, fates, vision))


def encode_now(preprocessor: Preprocessor, parsed: Parsed[R], marked: Segments, owner: str) -> Ids:
    """Blocks, and sets no limit: for the shadow check."""
    assert preprocessor.images
    fates = []
    for fate in _new_fates(preprocessor, parsed, owner):
        fates.append(fate)
        preprocessor.shadow.rest()
    placed = PlacedImages(marked, fates, preprocessor.images.vision)
    return placed.expand(Encoded(preprocessor.encoder.encode_now(placed.segments), [])).ids


def all_fates(rendering: Rendering[R]) -> list[Fate]:
    """Of every image in the conversation, those in the skipped messages too."""
    earlier, first_item = _skipped(rendering.resumption)
    if rendering.notes.fates:
        return [*earlier, *rendering.notes.fates]
    spent, sent = earlier[-1].spent if earlier else Spent(), rendering.parsed.request.images.sent
    return earlier + [Fate(first_item + each.item, each.omission, spent) for each in sent if each.omission]


def _new_fates(preprocessor: Preprocessor, parsed: Parsed[R], owner: str) -> Iterator[Fate]:
    assert preprocessor.images
    earlier, first_item = _skipped(parsed.lookup.resumption if parsed.lookup else None)
    spent, sent = earlier[-1].spent if earlier else Spent(), parsed.request.images.sent
    return preprocessor.images.fates(owner, sent, parsed.setup.max_images, spent, first_item)


def _skipped(resumption: Resumption | None) -> tuple[list[Fate], int]:
    """The fates of the images before the resume point, and the number of messages there."""
    if resumption is None:
        return [], 0
    fates, items = resumption.cached.fates, resumption.point.item
    return list(fates[: bisect_left(fates, items, key=attrgetter("item"))]), items
