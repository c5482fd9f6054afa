"""The prompt that asks a model for the text between a prefix and a suffix."""

from collections.abc import Container

from gateway.errors import InvalidRequest
from gateway.model import Model
from gateway.observe.record import Record
from gateway.prompt.dialects import BOS
from gateway.tokens.segments import Segments
from scheduler_bridge.protocol import Ids

# Of DeepSeek, Qwen and StarCoder. The prefix and the suffix stand between the last three tokens.
FORMATS = (
    (BOS, "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)


def fill_in_middle(added_tokens: Container[str], prefix: str, suffix: str) -> Segments:
    """Both stay text, even where they spell a token: they are the user's source code."""
    for tokens in FORMATS:
        if all(token in added_tokens for token in tokens):
            return Segments([*[""] * (len(tokens) - 2), prefix, suffix, ""], list(tokens))
    raise InvalidRequest("suffix: this model's tokenizer has no fill-in-the-middle tokens")


async def fill_in_middle_ids(model: Model, record: Record, prefix: object, suffix: str) -> Ids:
    if not isinstance(prefix, str):
        raise InvalidRequest("suffix: needs a prompt that is one string")
    prompt = fill_in_middle(model.files.added_tokens, prefix, suffix)
    if model.settings.request_log == "prompts":
        record.prompt = prompt.text()
    record.lap("render")
    encoded = await model.encoder.encode(prompt, limit=model.limits.max_prompt_tokens)
    record.lap("tokenize")
    return encoded.ids
