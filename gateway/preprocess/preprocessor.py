"""What the steps need to know of a model."""

from msgspec.structs import replace

from gateway.conversation.turns import Defaults
from gateway.history.cache import HistoryCache
from gateway.images.fates import ImageChecker
from gateway.prompt.interface import Template
from gateway.prompt.resumable import ResumableTemplate
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow


class Preprocessor:
    """The template, tokenizer and history cache that turn one model's requests into ids."""

    def __init__(
        self,
        template: Template,
        defaults: Defaults,
        encoder: Encoder,
        history: HistoryCache,
        shadow: Shadow,
        images: ImageChecker | None = None,
    ) -> None:
        self.template, self._defaults, self.encoder = template, defaults, encoder
        self.history, self.shadow = history, shadow
        self.images = images  # None unless the checkpoint reads them
        # The same template, if it can render a prompt from the middle on. A Jinja template cannot.
        self.resumable = template if isinstance(template, ResumableTemplate) else None
        self.resumes = self.resumable is not None and history.max_bytes > 0

    @property
    def defaults(self) -> Defaults:
        """The limit on images is the schedulers', so it can change. No turn resumes across that."""
        return replace(self._defaults, max_images=self.images.max_images()) if self.images else self._defaults

    def stop_resuming(self) -> None:
        self.resumes = False
