"""The fields of a Responses request that shape the response object, and leave the prompt alone."""

from msgspec import Raw

from gateway.api.responses.reasoning import ReasoningForms
from gateway.conversation.parts import NULL, read_object
from gateway.conversation.request import ConversationRequest, ReasoningOptions
from gateway.json_types import JsonObject


class RefersToStored(Exception):
    """A body names a stored response or item. It is read again once `references.py` has put those in.

    Being told spares every other request a search of its body.
    """


class ResponsesReasoning(ReasoningOptions):
    summary: str | None = None
    generate_summary: str | None = None  # its older name


class ResponseOptions(ConversationRequest, kw_only=True):
    previous_response_id: str | None = None
    store: bool | None = None
    include: list[str] | None = None
    reasoning: ResponsesReasoning | None = None
    # Only repeated in the response.
    metadata: Raw = NULL
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def read_metadata(self) -> JsonObject | None:
        return read_object(self.metadata, "metadata")

    def summary(self) -> str | None:
        asked = self.reasoning and (self.reasoning.summary or self.reasoning.generate_summary)
        if not asked or asked == "none":
            return None
        return asked if asked in ("concise", "detailed") else "auto"

    def reasoning_forms(self, *, is_stored: bool) -> ReasoningForms:
        """Unless a response is stored, some clients replay only `encrypted_content`, and never ask."""
        encrypted = not is_stored or "reasoning.encrypted_content" in (self.include or ())
        return ReasoningForms(summary=self.summary() is not None, encrypted=encrypted)
