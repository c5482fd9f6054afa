"""The reply side of a template."""

from collections.abc import Sequence
from typing import Protocol

from gateway.json_types import JsonObject
from gateway.reply.tags import Scanner, Schemas


class CallFormat(Protocol):
    @property
    def name(self) -> str:
        """As `--tool-call-parser` takes it."""

    @property
    def markers(self) -> tuple[str, ...]:
        """What only calls contain. A grammar keeps these out of text, and the decoder never hides them."""

    @property
    def gap(self) -> str:
        """What a grammar allows before the calls of a reply that has no text."""

    def scanner(self, tools: Schemas) -> Scanner:
        """A new one, for one reply."""

    def grammar(
        self, tools: Sequence[tuple[str, JsonObject | None]], *, parallel: bool, in_block: bool
    ) -> list[JsonObject]:
        """The parts, in order, of one call or more, as formats of an xgrammar structural tag.

        Each tool comes with the schema that its arguments must fit, if any. `in_block`: the prompt has
        already written the block's opener.
        """
