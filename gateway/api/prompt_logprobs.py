"""The logprobs of a prompt's own tokens: how many a request may ask for, and their OpenAI and vLLM forms."""

from collections.abc import Sequence
from typing import Any

from gateway.errors import InvalidRequest
from gateway.generation.generation import GenerationRequest
from gateway.reply.vocabulary import Vocabulary
from scheduler_bridge.protocol import MAX_PROMPT_LOGPROBS, Logprobs

# A stream's chunks are written on the event loop, where all other requests wait for them.
MAX_STREAMED_PROMPT_LOGPROBS = 16_384
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, the bytes that start no character


def check_prompt_logprob_count(requests: Sequence[GenerationRequest], field: str, *, stream: bool) -> None:
    count = 0
    for each in requests:
        if each.prompt_logprobs_from is not None:
            per_token = 1 + (each.fields.top_logprobs or 0) + len(each.logprob_ids)
            count += max(0, len(each.ids) - each.prompt_logprobs_from) * per_token * (each.fields.n or 1)
    limit = MAX_STREAMED_PROMPT_LOGPROBS if stream else MAX_PROMPT_LOGPROBS
    if count > limit:
        raise InvalidRequest(
            f"{field}: asks for {count} prompt logprobs, counting each token's alternatives; "
            f"at most {limit}{' in a stream' if stream else ''}"
        )


def text_offsets(text: str, ids: Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """Where each token starts in `text`, in characters. One that the text lacks, like BOS, has no width."""
    encoded, offsets = text.encode(errors="replace"), []
    position = characters = 0
    for token in ids:
        offsets.append(characters)
        spelled = vocabulary.token_bytes(token)
        # Some tokenizers add a space before the first word.
        for piece in (spelled, spelled.removeprefix(b" ")):
            if encoded.startswith(piece, position):
                position += len(piece)
                characters += len(piece.translate(None, _CONTINUATION_BYTES))
                break
    return offsets


def by_id(token: int, scores: Logprobs, top: int, vocabulary: Vocabulary) -> dict[str, Any]:
    """One position of vLLM's `prompt_logprobs`. A token's rank is null unless it is among the likeliest."""
    ranked: dict[int, tuple[float, int | None]] = {token: (scores.chosen, None)}
    ranked |= {other: (logprob, rank) for rank, (other, logprob) in enumerate(scores.top[:top], 1)}
    return {
        str(each): {
            "logprob": logprob,
            "rank": rank,
            "decoded_token": vocabulary.token_bytes(each).decode(errors="replace"),
        }
        for each, (logprob, rank) in ranked.items()
    }
