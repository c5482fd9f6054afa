"""One served model."""

from collections.abc import Sequence

from gateway.admission.keys import Key
from gateway.admission.sampling import model_defaults
from gateway.conversation.request import LEVELS
from gateway.conversation.turns import Defaults
from gateway.generation.generation import Generation, GenerationRequest
from gateway.generation.limits import TokenLimits
from gateway.generation.policy import TurnPolicy
from gateway.history.cache import HistoryCache
from gateway.images.fates import ImageChecker
from gateway.preprocess.preprocessor import Preprocessor
from gateway.prompt.dialects import GROUNDING
from gateway.prompt.template import load_template
from gateway.reply.vocabulary import Vocabulary
from gateway.settings.fields import GatewaySettings
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow
from scheduler_bridge import model_files
from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.images.vision import read_vision


class Model:
    """All that depends on the model: its template, its tokenizer, its schedulers and their limits."""

    def __init__(self, settings: GatewaySettings, shadow: Shadow, aliases: Sequence[str] = ()) -> None:
        self.settings, self.aliases = settings, aliases
        self.name = settings.served_model_name or settings.model
        self.files = files = model_files.fetch(settings.model, settings.revision)
        self.template = load_template(
            files, settings.dialect, settings.chat_template, settings.tool_call_parser
        )
        self._sampling_defaults = model_defaults(files.generation_config, settings.max_output_tokens)
        self.fleet = Fleet(settings.scheduler, files.vocabulary_hash, settings.bridge_keys, files.shape)
        self.limits = TokenLimits(files, self.fleet, settings.context_length)

        self.encoder = Encoder(files, backend=settings.tokenizer_backend, shadow=shadow)
        vision = read_vision(files) if self.template.name == "v41" else None
        shown_tokens = (*self.template.calls.markers, *(GROUNDING if vision else ()))
        self.vocabulary = Vocabulary(self.encoder.reference, shown_tokens)
        self.turn_policy = TurnPolicy(settings, files, self.encoder.reference)
        thinking = (
            self.template.default_thinking if settings.default_thinking is None else settings.default_thinking
        )
        defaults = Defaults(
            thinking,
            LEVELS[settings.default_reasoning_effort],
            messages_thinking=bool(settings.default_thinking),
        )
        history = HistoryCache(settings.max_history_bytes)
        images = ImageChecker(vision, lambda: self.fleet.max_images) if vision else None
        self.preprocessor = Preprocessor(self.template, defaults, self.encoder, history, shadow, images)

    @property
    def input_modalities(self) -> list[str]:
        """Images need both a checkpoint and a scheduler that read them."""
        return ["text", "image"] if self.preprocessor.defaults.max_images else ["text"]

    def new_generation(self, key: Key, requests: Sequence[GenerationRequest]) -> Generation:
        """Raises if the requests are past the model's limits."""
        return Generation(self.fleet, self.limits, self.vocabulary, self._sampling_defaults, key, requests)
