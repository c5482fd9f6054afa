"""How many tokens a model takes, and which."""

from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.model_files import ModelFiles


class TokenLimits:
    """A model's context length and vocabulary size: its files', until a scheduler has stated its own."""

    def __init__(self, files: ModelFiles, fleet: Fleet, context_length: int | None) -> None:
        self._files, self._fleet, self._context_length = files, fleet, context_length

    @property
    def context_length(self) -> int:
        held = self._fleet.info.context_length if self._fleet.info else self._files.context_length
        return min(held, self._context_length or held)

    @property
    def max_prompt_tokens(self) -> int:
        limit = self.context_length - 1
        return min(limit, self._fleet.info.max_prompt_tokens) if self._fleet.info else limit

    @property
    def max_counted_tokens(self) -> int:
        """For routes that generate nothing: an agent may ask how far past the context it is."""
        return max(2 * self.context_length, 2**21)

    @property
    def vocab_size(self) -> int:
        return self._fleet.info.vocab_size if self._fleet.info else self._files.vocab_size
