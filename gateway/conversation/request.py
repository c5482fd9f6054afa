"""What a request to any of the three conversation APIs can say, and how the gateway asks it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from copy import copy
from itertools import accumulate, groupby
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.admission.decoding import JsonBytes, decode
from gateway.admission.sampling import Budget, SamplingFields
from gateway.admission.values import PART_LIMIT, Values, check_part
from gateway.conversation.fields import RequestFields
from gateway.conversation.images import ImageReader
from gateway.conversation.parts import NULL, read_object
from gateway.conversation.turns import (
    Assistant,
    Conversation,
    Defaults,
    Effort,
    ReplyFormat,
    Setup,
    Tool,
    Turn,
)
from gateway.conversation.unknown import UnknownTypes
from gateway.errors import BodyTooLarge, InvalidRequest

T = TypeVar("T")

# Each takes over ten tokens, so no context holds this many. Inside strings, they escape the body's count.
MAX_PAST_ARGUMENTS = 131_072

AskedEffort: TypeAlias = (
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]
    | Annotated[int, Meta(ge=1, le=100)]
)
LEVELS: dict[str, Effort] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
    "ultra": "max",
}


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Budget | None = None


class ReasoningOptions(Struct):
    effort: AskedEffort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None


class TemplateSwitches(Struct):
    """The keys of `chat_template_kwargs` that mean something in every dialect."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_mode: Literal["thinking", "chat"] | None = None
    reasoning_effort: AskedEffort | None = None
    thinking_budget: Budget | None = None


_decode_switches = msgspec.json.Decoder(TemplateSwitches | None).decode
_NO_THINKING, _NO_REASONING, _NO_SWITCHES = ThinkingOptions(), ReasoningOptions(), TemplateSwitches()


class SetupItem(NamedTuple):
    """An item of the history that changes the setup, as one that declares tools does."""

    position: int  # in the whole history
    kind: str
    json: bytes


class ConversationRequest(RequestFields, kw_only=True, dict=True):
    """A body whose history is still undecoded, so that a known beginning of it need not be read.

    Two rules make that sound. The setup depends on no items but `setup_items`, which are kept when the
    beginning is skipped. And the items from the start of an `Assistant` turn on read the same alone as
    they do after the others, unless another `Assistant` turn comes just before.
    """

    items_field: ClassVar[str] = "messages"

    tools: Raw = NULL  # undecoded too, because every turn repeats them
    thinking: ThinkingOptions | bool | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningOptions | None = None
    reasoning_effort: AskedEffort | None = None
    thinking_token_budget: Budget | None = None
    max_thinking_tokens: Budget | None = None
    chat_template_kwargs: Raw = NULL

    def __post_init__(self) -> None:
        self.unknown_types = UnknownTypes()  # those met so far, in reading the tools and the items
        self.images = ImageReader(sees=False)  # those met so far in the latest reading of the items
        self.values: Values | None = None  # of the body, if they were counted

    def items(self) -> list[Raw]:
        """The history, as slices of the body."""
        raise NotImplementedError

    def setup_items(self) -> tuple[SetupItem, ...]:
        return ()

    def skip(self, count: int, setup_items: tuple[SetupItem, ...]) -> None:
        """Take note that so many items were cut out before these. `setup_items` were among them."""

    def tools_json(self) -> bytes:
        """All that `read_tools` looks at."""
        return bytes(self.tools)

    def read_tools(self) -> tuple[Tool, ...]:
        """All that are declared."""
        raise NotImplementedError

    def setup(self, defaults: Defaults, tools: tuple[Tool, ...]) -> Setup:
        raise NotImplementedError

    def turns(self) -> Iterator[tuple[int, Turn]]:
        """Each with the index of the item in which it starts."""
        raise NotImplementedError

    def continues(self, ends_with_assistant: bool) -> bool:
        """Whether the reply goes on from the last item."""
        return False

    def conversation(self, defaults: Defaults) -> Conversation:
        return next(self.parts(self.setup(defaults, self.read_tools())))[0]

    def parts(self, setup: Setup, part_bytes: int | None = None) -> Iterator[tuple[Conversation, bool]]:
        """The conversation, cut before an assistant's turn about every `part_bytes`. True marks the last."""
        items, self.images = self.items(), ImageReader(sees=setup.max_images > 0)
        ends = list(accumulate(map(len, items))) if part_bytes else []
        due = bisect_right(ends, part_bytes) if part_bytes else len(items)
        turns: list[Turn] = []
        origins: list[int] = []
        was_assistant = has_neighbours = False
        arguments = 0
        for index, turn in self.turns():
            if type(turn) is Assistant:
                for call in turn.calls:
                    arguments += 1 if isinstance(call.arguments, str) else len(call.arguments)
                if arguments > MAX_PAST_ARGUMENTS:
                    raise BodyTooLarge(
                        f"{self.items_field}: more than {MAX_PAST_ARGUMENTS} arguments in calls"
                    )
                if was_assistant:
                    has_neighbours = True
                elif index >= due and turns:
                    if has_neighbours:
                        turns, origins = _join_replies(turns, origins)
                    yield Conversation(setup, turns, origins), False
                    turns, origins, due = [], [], bisect_right(ends, ends[index] + (part_bytes or 0))
                was_assistant = True
            else:
                was_assistant = False
            turns.append(turn)
            origins.append(index)
        continues = self.continues(was_assistant and origins[-1] == len(items) - 1)
        if has_neighbours:
            turns, origins = _join_replies(turns, origins)
        yield (
            self._continued(setup, turns, origins) if continues else Conversation(setup, turns, origins),
            True,
        )

    def sampling(self) -> SamplingFields:
        fields = copy(self)  # a tenth of the cost of building one by names
        fields.thinking_budget = first(
            self._thinking().budget_tokens,
            self.thinking_budget,
            self.thinking_token_budget,
            self.max_thinking_tokens,
            (self.reasoning or _NO_REASONING).max_tokens,
            self._switches().thinking_budget,
        )
        return fields

    def _setup(
        self,
        defaults: Defaults,
        choice: tuple[tuple[Tool, ...], bool],
        *,
        parallel_calls: bool,
        reply_format: ReplyFormat | None,
        system: str = "",
        effort: AskedEffort | None = None,
    ) -> Setup:
        """`effort` is one that, unlike OpenAI's, can only switch thinking off."""
        self.check_supported()
        reasoning, switches = self.reasoning or _NO_REASONING, self._switches()
        kind = self._thinking().type
        asked = first(self.reasoning_effort, reasoning.effort, switches.reasoning_effort)
        thinking = first(
            self.thinking if isinstance(self.thinking, bool) else None,
            None if kind is None else kind != "disabled",
            self.enable_thinking,
            reasoning.enabled,
            switches.thinking,
            switches.enable_thinking,
            None if switches.thinking_mode is None else switches.thinking_mode == "thinking",
            False if effort == "none" else None,
            None if asked is None else asked != "none",
        )
        level = effort or asked
        return Setup(
            thinking=self._default_thinking(defaults) if thinking is None else thinking,
            effort=level if isinstance(level, int) else LEVELS.get(level or "", defaults.effort),
            system=system,
            tools=choice[0],
            must_call=choice[1],
            parallel_calls=parallel_calls,
            reply_format=reply_format,
            template_arguments=read_object(self.chat_template_kwargs, "chat_template_kwargs") or {},
            max_images=defaults.max_images,
        )

    def _default_thinking(self, defaults: Defaults) -> bool:
        return defaults.thinking

    def _thinking(self) -> ThinkingOptions:
        return self.thinking if isinstance(self.thinking, ThinkingOptions) else _NO_THINKING

    def _switches(self) -> TemplateSwitches:
        if self.chat_template_kwargs is NULL:
            return _NO_SWITCHES
        return decode(_decode_switches, self.chat_template_kwargs, "chat_template_kwargs") or _NO_SWITCHES

    def _decode_items(self, decoder: Callable[[JsonBytes], T]) -> Iterator[tuple[int, T]]:
        items, field = self.items(), self.items_field
        if not items:
            raise InvalidRequest(f"{field}: at least one message is required")
        harmless_bytes, images = PART_LIMIT.harmless_bytes, self.images
        for index, item in enumerate(items):
            if len(item) > harmless_bytes:
                check_part(item, f"{field}[{index}]", PART_LIMIT, self.values)
            try:
                decoded = decoder(item)
            except (msgspec.MsgspecError, ValueError, RecursionError):  # its path is built only on errors
                decoded = decode(decoder, item, f"{field}[{index}]")
            images.item = index
            yield index, decoded

    def _continued(self, setup: Setup, turns: list[Turn], origins: list[int]) -> Conversation:
        # A grammar describes a reply from its start, so it cannot take over in the middle of one.
        if setup.must_call or setup.reply_format:
            raise InvalidRequest(
                f"{self.items_field}: a final assistant message cannot be continued "
                "together with a reply format or a required call"
            )
        return Conversation(setup, turns, origins, continue_final=True)


def _join_replies(turns: list[Turn], origins: list[int]) -> tuple[list[Turn], list[int]]:
    """Neighbouring `Assistant` turns are one, up to the last that has calls.

    Proxies split a reply so. Left apart, they would show the model announcing work and then ending its turn.
    """
    joined: list[tuple[Turn, int]] = []
    for _, group in groupby(zip(turns, origins, strict=True), lambda pair: isinstance(pair[0], Assistant)):
        run = list(group)
        replies = [turn for turn, _ in run if isinstance(turn, Assistant)]
        while replies and not replies[-1].calls:
            replies.pop()
        if len(replies) > 1:
            reply = Assistant(
                "\n\n".join([each.content for each in replies if each.content]),
                "\n\n".join([each.reasoning for each in replies if each.reasoning]),
                tuple([call for each in replies for call in each.calls]),
            )
            run[: len(replies)] = [(reply, run[0][1])]
        joined += run
    return [turn for turn, _ in joined], [origin for _, origin in joined]


def first(*values: Any) -> Any:
    """The first value that is stated."""
    for value in values:
        if value is not None:
            return value
    return None
