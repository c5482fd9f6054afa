"""What parsing and rendering a body has found, apart from the prompt's text."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import msgspec

from gateway.admission.decoding import JsonBytes, decode_body
from gateway.admission.outline import Outliner
from gateway.admission.values import Values
from gateway.conversation.request import ConversationRequest
from gateway.conversation.turns import Conversation, Setup, Turn
from gateway.history.lookup import HistoryLookup
from gateway.images.fates import Fate
from gateway.prompt.interface import Checkpoint, Prompt
from gateway.tokens.segments import Segments
from scheduler_bridge.protocol import Ids

R = TypeVar("R", bound=ConversationRequest)


@cache
def _decoder(kind: type[R]) -> Callable[[JsonBytes], R]:
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    return Outliner(kind, {name: types[name] for name in (kind.items_field, "tools")}).decode


def split(kind: type[R], body: bytes) -> tuple[R, bytes]:
    """The request, whose messages are still undecoded, and the bytes that they are views of."""
    return decode_body(_decoder(kind), body)


class Parsed(NamedTuple, Generic[R]):
    """A decoded request and its setup. Its messages are still raw JSON."""

    request: R  # if resumed, it lacks the known messages
    body: bytes  # as it was sent
    source: bytes  # what `request` was decoded from: the body, perhaps mended, less the known messages
    setup: Setup
    setup_json: bytes
    values: Values | None  # of all messages, known ones too; None if there was no need to count
    lookup: HistoryLookup | None


class NewHead(NamedTuple):
    """A head (system text and tools) that was rendered for this request, and is to be cached."""

    source: bytes  # what `Heads` finds it by
    controls: int


class RenderNotes(Generic[R]):
    """What rendering finds beside the text: how the prompt ends, and where a later turn could resume.

    It is filled part by part, and `resuming.remember` builds the cached request from it.
    """

    ending: Prompt  # the last part, which says how the reply begins
    continue_final: bool
    fates: Sequence[Fate] = ()  # of the conversation's images, once it is tokenized

    def __init__(self, parsed: Parsed[R]) -> None:
        self.parsed = parsed
        self.known_ids: Ids | None = None  # of a beginning that was not rendered
        self.new_head: NewHead | None = None
        self.opening: list[Turn] = []  # the turns, at least up to the first assistant's
        self.controls = 0  # how many control tokens have been rendered
        self._origins: list[int] = []  # for each turn, the index of its message
        # For each part: how many turns and control tokens came before it, and its checkpoints.
        self._checkpoints: list[tuple[int, int, list[Checkpoint]]] = []

    def add(self, part: Conversation, prompt: Prompt, *, is_last: bool = True) -> Segments:
        """Note a rendered part, and return its text. Only the last keeps the header of a reply."""
        content = prompt.content
        assert isinstance(content, Segments)
        if not is_last:
            kept = prompt.checkpoints[-1].control
            del content.runs[kept + 1 :], content.controls[kept:]
        if len(self._checkpoints) < 2:
            self.opening += part.turns[:1] if self._checkpoints else part.turns
        self._checkpoints.append((len(self._origins), self.controls, prompt.checkpoints))
        self._origins += part.origins
        self.controls += len(content.controls)
        self.ending, self.continue_final = prompt, part.continue_final
        return content

    def checkpoints(self) -> Iterator[tuple[int, int, Hashable]]:
        """Each checkpoint between two messages, as (next message, next control token, template state)."""
        origins = [*self._origins, len(self.parsed.request.items())]
        for turns, controls, points in self._checkpoints:
            for point in points:
                if point.turn and origins[turns + point.turn - 1] < (item := origins[turns + point.turn]):
                    yield item, controls + point.control, point.state
