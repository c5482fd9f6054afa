"""What the parser reads: text, and the tags of tool calls, however a model's family spells them."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

Schemas: TypeAlias = Mapping[str, dict[str, Any]]  # of the declared tools, by the name that the model writes

TagKind: TypeAlias = Literal[
    "block_open",
    "block_close",
    "call_open",
    "call_close",
    "parameter_open",
    "parameter_close",
    "other_close",  # a closer that does not say what it closes
    "cut_off",  # the start of an opener, in which the reply ends
    "unreadable",  # damage that has no clear reading; in a block or a call, it fails the reply
]

# What was wrong with a reply. The names are public, as a metric's label and in the log.
Repair: TypeAlias = Literal[
    "wrapped_arguments",
    "json_body",
    "value_not_json",
    "missing_string_flag",
    "misspelt_tag",
    "missing_closer",
    "orphan_closer",
    "missing_block",
    "text_in_block",
    "call_in_reasoning",
    "stray_think_mark",
]


class Tag(Struct, frozen=True, gc=False):
    kind: TagKind
    text: str  # as the model wrote it, for where it turns out to be only text
    name: str = ""  # of the tool or the parameter
    is_string: bool | None = None  # of a parameter's value; None lets the schema decide
    repair: Repair | None = None


class Scanner(Protocol):
    """Finds one family's tags in one reply. What it finds must not depend on how the text is chunked."""

    @property
    def gap(self) -> str | None:
        """What the template writes between text and calls, and so is no part of the text. None: any space."""

    @property
    def held(self) -> str:
        """Text that it has taken and not given back, because a tag may begin with it."""

    @property
    def is_idle(self) -> bool:
        """Whether a chunk without `<` may skip the scanner, which would pass it on unchanged."""

    @property
    def holds_arguments(self) -> bool:
        """Whether it is inside a call that it has not reported yet, because the tool's name comes last."""

    def feed(self, text: str) -> list[Tag | str]: ...

    def finish(self) -> list[Tag | str]:
        """No more text follows: release what is held."""
