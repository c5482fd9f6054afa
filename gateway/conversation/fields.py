"""The fields that all of OpenAI's and Anthropic's generating routes share."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar

from gateway.admission.sampling import CacheSalt, Label, Priority, SamplingFields
from gateway.errors import UnsupportedField

_GRAMMARS = (
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
)


class RequestFields(SamplingFields, kw_only=True):
    """The base of those routes' requests: their common options, and the fields that they refuse."""

    # Fields that promise something about the output which the gateway cannot keep, and what to do instead.
    refused: ClassVar[dict[str, str]] = {
        **dict.fromkeys(_GRAMMARS, "use a reply format, or a grammar on /generate"),
        "stop_regex": "use stop",
        "include_stop_str_in_output": "use no_stop_trim",
        "bad_words": "use logit_bias",
        "allowed_token_ids": "use logit_bias",
        "custom_logit_processor": "use logit_bias",
        "use_beam_search": "use n",
        "prompt_logprobs": "use /v1/completions or /generate",
        "lora_path": "the gateway serves one model",
    }

    stream: bool | None = None
    rid: Label | None = None
    priority: Priority | None = None
    cache_salt: CacheSalt | None = None

    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    structured_outputs: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    grammar: Any = None
    stop_regex: Any = None
    include_stop_str_in_output: Any = None
    bad_words: Any = None
    allowed_token_ids: Any = None
    custom_logit_processor: Any = None
    use_beam_search: Any = None
    prompt_logprobs: Any = None
    lora_path: Any = None

    def check_supported(self) -> None:
        if any(_refused_values(type(self))(self)):
            name = next(name for name in self.refused if getattr(self, name))
            raise UnsupportedField(name, self.refused[name])


@cache
def _refused_values(kind: type[RequestFields]) -> Callable[[RequestFields], tuple[object, ...]]:
    """One call reads them all. A loop over the names was 2% of a small request's work."""
    return attrgetter(*kind.refused)
