"""A parsed request to its prompt's text, less any beginning whose ids are known.

A next turn is rendered from the point where it resumes. A conversation's first turns are rendered after their
head, the system text and tools, if that is known.

A long body of which nothing is known is rendered in parts, divided just before an assistant's turn. Each part
resumes from the last checkpoint of the one before, just as a next turn would. The encoder takes each part as
it comes (`tokens/parallel.py`), so that decoding and rendering overlap with encoding. Messages are decoded in
order, so the first error is the one that a whole read meets.
"""

import time
from collections.abc import Iterator
from typing import Generic

import msgspec

from gateway.conversation.images import MARK
from gateway.conversation.turns import Assistant, Conversation, User
from gateway.history.reading import NewHead, Parsed, R, RenderNotes
from gateway.preprocess.parse import parse_whole
from gateway.preprocess.preprocessor import Preprocessor
from gateway.prompt.interface import Prompt
from gateway.prompt.resumable import ResumableTemplate
from gateway.tokens.segments import Segments

# Each part costs about 50 µs. With small parts a second thread starts encoding sooner, and idles less.
PARTS, MIN_PART_BYTES, MAX_PART_BYTES = 16, 40 * 1024, 160 * 1024
# Claude Code moves `cache_control` off its first message, so the next turns cannot resume either.
MAX_REPLIES_AFTER_HEAD = 2
MIN_HEAD_BYTES = 2048  # a shorter one is encoded faster than it is looked up


class CannotResume(Exception):
    """What follows a known beginning cannot be read without it."""


class HasImages(Exception):
    """The text cannot be encoded part by part, because it has marks whose fate must be decided first."""


def render(preprocessor: Preprocessor, parsed: Parsed[R]) -> "Rendering[R]":
    """Lazy: the text is made as the tokenizer asks for it, on the tokenizer's threads if there is much."""
    return Rendering(preprocessor, parsed)


def render_plainly(
    preprocessor: Preprocessor, kind: type[R], body: bytes, max_images: int | None = None
) -> tuple[Parsed[R], Prompt]:
    """With no shortcut, for showing a prompt and for the shadow check. Blocks.

    `max_images` is the limit of an earlier reading, since which the schedulers may have changed.
    """
    parsed = parse_whole(preprocessor, kind, body)
    if max_images is not None:
        parsed = parsed._replace(setup=msgspec.structs.replace(parsed.setup, max_images=max_images))
    conversation, _ = next(parsed.request.parts(parsed.setup))
    return parsed, preprocessor.template.render(conversation)


class Rendering(Generic[R]):
    """One request's prompt, whole or in parts. `notes` is complete once all of it has been made."""

    notes: RenderNotes[R]

    def __init__(self, preprocessor: Preprocessor, parsed: Parsed[R]) -> None:
        self.parsed = parsed
        self.resumption = parsed.lookup.resumption if parsed.lookup else None
        self.skips_a_beginning = self.resumption is not None
        self.rendering_s = 0.0  # spent in `parts`
        self._preprocessor = preprocessor

    def whole(self) -> Segments | str:
        if self._preprocessor.resumable and self.parsed.lookup:
            return Segments.join(self._render(self._preprocessor.resumable, None))
        conversation, _ = next(self.parsed.request.parts(self.parsed.setup))
        self.notes = notes = RenderNotes(self.parsed)
        notes.ending = self._preprocessor.template.render(conversation)
        notes.continue_final = conversation.continue_final
        return notes.ending.content

    def parts(self, template: ResumableTemplate) -> Iterator[Segments]:
        part_bytes = min(max(len(self.parsed.body) // PARTS, MIN_PART_BYTES), MAX_PART_BYTES)
        began = time.perf_counter()
        for part in self._render(template, part_bytes if template.only_appends(self.parsed.setup) else None):
            if self.parsed.request.images.has_marks:
                raise HasImages
            self.rendering_s += time.perf_counter() - began
            yield part
            began = time.perf_counter()

    def _render(self, template: ResumableTemplate, part_bytes: int | None) -> Iterator[Segments]:
        self.notes = notes = RenderNotes(self.parsed)
        lookup, parts = self.parsed.lookup, self.parsed.request.parts(self.parsed.setup, part_bytes)
        part, is_last = next(parts)
        if resumption := self.resumption:
            point = resumption.point
            if (rest := template.resume(part, point.state)) is None:
                raise CannotResume
            notes.known_ids = resumption.cached.ids[: point.id_offset]
            yield notes.add(part, rest)
        elif lookup and lookup.heads and is_last and (head_source := self._head_source(template, part)):
            notes.known_ids = lookup.heads.ids(lookup.scope, head_source)
            self.skips_a_beginning = notes.known_ids is not None
            if not self.skips_a_beginning:
                head = template.render_head(part)
                notes.controls = len(head.controls)
                notes.new_head = NewHead(head_source, notes.controls)
                yield head
            yield notes.add(part, template.render_after_head(part))
        else:
            yield notes.add(part, template.render(part), is_last=is_last)
            for part, is_last in parts:
                prompt = template.resume(part, notes.ending.checkpoints[-1].state)
                assert prompt  # the template only appends
                yield notes.add(part, prompt, is_last=is_last)

    def _head_source(self, template: ResumableTemplate, conversation: Conversation) -> bytes | None:
        """All that the head is rendered from. None unless it is worth keeping, and a user's text follows."""
        turns, count = conversation.turns, template.head_turns(conversation)
        if count == len(turns) or not isinstance(turns[count], User):
            return None
        if sum(isinstance(turn, Assistant) for turn in turns) > MAX_REPLIES_AFTER_HEAD:
            return None
        source = self.parsed.setup_json + msgspec.msgpack.encode(turns[:count])
        if self.parsed.request.images.has_marks and MARK.encode() in source:  # it does not say which image
            return None
        return source if len(source) >= MIN_HEAD_BYTES else None
