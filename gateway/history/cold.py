"""Reading a body of which no message is known, a part at a time.

The messages are divided just before an assistant's turn. The first part is rendered as a prompt of its
own, and each later one resumes from the last checkpoint of the part before, just as a next turn would.
The encoder takes each part as it comes (`tokens/parallel.py`), so that decoding and rendering overlap
with encoding. Messages are decoded in order, so the first error is the one that a whole read meets.

A conversation's first turns are divided after the head instead, which is skipped if its ids are known.
"""

import time
from collections.abc import Iterator
from typing import Generic

import msgspec

from gateway.admission.values import CONVERSATION_LIMIT, count_values
from gateway.conversation.turns import Assistant, Conversation, Defaults, User
from gateway.history.heads import Heads, read_setup
from gateway.history.reading import NewHead, R, Reading, parse
from gateway.prompt.resumable import ResumableTemplate
from gateway.tokens.segments import Segments

# Each part costs about 50 µs. Small ones set the second thread to work sooner, and leave it idle less.
PARTS, MIN_PART_BYTES, MAX_PART_BYTES = 16, 40 * 1024, 160 * 1024
# Claude Code moves `cache_control` off its first message, so the turns just after the first are cold too.
MAX_REPLIES_AFTER_HEAD = 2
MIN_HEAD_BYTES = 2048  # a shorter one is encoded faster than it is looked up


class ColdReader(Generic[R]):
    """Reads one body. `reading` is complete once `parts` is exhausted or `whole` has returned."""

    reading: Reading[R]

    def __init__(
        self,
        kind: type[R],
        body: bytes,
        template: ResumableTemplate,
        defaults: Defaults,
        heads: Heads | None,
        scope: str,
    ) -> None:
        self.skipped_head = False
        self.rendering_s = 0.0  # spent in `parts`
        self._kind, self._body, self._template, self._defaults = kind, body, template, defaults
        self._heads, self._scope = heads, scope

    def whole(self) -> Segments:
        return Segments.join(self._render(None))

    def parts(self) -> Iterator[Segments]:
        began = time.perf_counter()
        for part in self._render(min(max(len(self._body) // PARTS, MIN_PART_BYTES), MAX_PART_BYTES)):
            self.rendering_s += time.perf_counter() - began
            yield part
            began = time.perf_counter()

    def _render(self, part_bytes: int | None) -> Iterator[Segments]:
        template, body, heads = self._template, self._body, self._heads
        values = count_values(body, CONVERSATION_LIMIT) if len(body) > min(CONVERSATION_LIMIT) else None
        request, source = parse(self._kind, body)
        defaults = self._defaults
        setup, json = (
            heads.read_setup(self._scope, request, defaults) if heads else read_setup(request, defaults)
        )
        self.reading = reading = Reading(request, source, setup, json, values)

        parts = request.parts(setup, part_bytes if template.only_appends(setup) else None)
        part, is_last = next(parts)
        if heads and is_last and (head_source := self._head_source(part)):
            reading.known_ids = heads.ids(self._scope, head_source)
            self.skipped_head = reading.known_ids is not None
            if not self.skipped_head:
                head = template.render_head(part)
                reading.controls = len(head.controls)
                reading.new_head = NewHead(head_source, reading.controls)
                yield head
            yield reading.add(part, template.render_after_head(part))
            return
        yield reading.add(part, template.render(part), is_last=is_last)
        for part, is_last in parts:
            prompt = template.resume(part, reading.ending.checkpoints[-1].state)
            assert prompt  # the template only appends
            yield reading.add(part, prompt, is_last=is_last)

    def _head_source(self, conversation: Conversation) -> bytes | None:
        """All that the head is rendered from. None unless it is worth keeping, and a user's text follows."""
        turns, count = conversation.turns, self._template.head_turns(conversation)
        if count == len(turns) or not isinstance(turns[count], User):
            return None
        if sum(isinstance(turn, Assistant) for turn in turns) > MAX_REPLIES_AFTER_HEAD:
            return None
        source = self.reading.setup_json + msgspec.msgpack.encode(turns[:count])
        return source if len(source) >= MIN_HEAD_BYTES else None
