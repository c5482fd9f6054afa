"""Writing a `/generate` reply. As in SGLang, each chunk of a stream holds the whole reply so far."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from gateway.api.openai import DONE, error_event, event
from gateway.errors import RequestError
from gateway.generation.choice import Choice, plain_text
from gateway.generation.generation import Generation
from gateway.http.exchange import to_json
from gateway.reply.events import Event
from gateway.reply.vocabulary import Vocabulary

# A chunk for every token would cost the square of the reply's length. So a long reply waits until it
# has grown by this share; a reply without logprobs has a chunk for each of its first 1,024 tokens.
GROWTH = 1 / 512
GROWTH_WITH_LOGPROBS = 1 / 32


class GenerateWriter:
    """Writes a generation in the shape of SGLang's `/generate`, whole or as a stream."""

    def __init__(self, generation: Generation, vocabulary: Vocabulary | None, *, as_list: bool) -> None:
        """With a vocabulary, logprobs carry their tokens' text."""
        self._generation, self._vocabulary, self._as_list = generation, vocabulary, as_list
        self._started_at = time.monotonic()
        self._texts: list[list[str]] = [[] for _ in generation.choices]
        self._sent_ids = [0] * len(generation.choices)
        # Each position's logprobs as JSON, written once however many chunks repeat them.
        self._scores: list[defaultdict[str, list[bytes]]] = [defaultdict(list) for _ in generation.choices]
        self._prompt_scores: dict[int, dict[str, Raw]] = {}  # by choice, and also written once

    def open(self) -> bytes:
        return b""

    def write(self, choice: Choice, events: list[Event]) -> bytes:
        pieces, sent = self._texts[choice.index], self._sent_ids[choice.index]
        pieces.append(plain_text(events))
        wait_for = int(sent * (GROWTH_WITH_LOGPROBS if choice.logprobs else GROWTH))
        if not choice.finish and len(choice.ids) - sent < max(1, wait_for):
            return b""
        self._sent_ids[choice.index] = len(choice.ids)
        pieces[:] = ["".join(pieces)]
        reply = self._reply(choice, pieces[0])
        return event({**reply, "index": choice.index} if self._as_list else reply)

    def keep_alive(self) -> bytes:
        # SGLang's own clients parse every line that is not blank as JSON, so a comment would break them.
        return b"\n"

    def close(self) -> bytes:
        return DONE

    def fail(self, error: RequestError) -> bytes:
        return error_event(error)

    def whole(self) -> object:
        replies = [self._reply(choice, plain_text(choice.events)) for choice in self._generation.choices]
        return replies if self._as_list else replies[0]

    def _reply(self, choice: Choice, text: str) -> dict[str, Any]:
        sampling = choice.request.sampling
        meta: dict[str, Any] = {
            "id": choice.request.label,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.prompt_ids),
            "completion_tokens": len(choice.ids),
            "cached_tokens": choice.cached_tokens,
        }
        if choice.finish:
            meta["e2e_latency"] = time.monotonic() - self._started_at
        if sampling.top_logprobs is not None:
            meta |= self._prompt_logprobs(choice) | self._logprobs(choice)
        return {"text": text, "output_ids": choice.ids, "meta_info": meta}

    def _prompt_logprobs(self, choice: Choice) -> dict[str, Raw]:
        if choice.index not in self._prompt_scores:
            sampling, scores = choice.request.sampling, choice.prompt_logprobs
            columns: dict[str, list[Any]] = {"input_token_logprobs": []}
            if (scored_from := choice.prompt_logprobs_from) is not None:
                first, *ids = choice.prompt_ids[scored_from - 1 :].tolist()
                chosen = [(token, each.chosen) for token, each in zip(ids, scores, strict=False)]
                columns["input_token_logprobs"] = self._scored([(first, None), *chosen])
                if sampling.top_logprobs:
                    columns["input_top_logprobs"] = [None, *(self._scored(each.top) for each in scores)]
                if sampling.logprob_ids:
                    requested = (self._scored(each.requested) for each in scores)
                    columns["input_token_ids_logprobs"] = [None, *requested]
            self._prompt_scores[choice.index] = {name: Raw(to_json(each)) for name, each in columns.items()}
        return self._prompt_scores[choice.index]

    def _logprobs(self, choice: Choice) -> dict[str, Raw]:
        sampling, written = choice.request.sampling, self._scores[choice.index]
        chosen = written["output_token_logprobs"]
        top = written["output_top_logprobs"] if sampling.top_logprobs else None
        requested = written["output_token_ids_logprobs"] if sampling.logprob_ids else None
        start = len(chosen)
        for token, scores in zip(choice.ids[start:], choice.take_logprobs(start, None), strict=False):
            chosen.append(to_json(self._scored([(token, scores.chosen)])[0]))
            if top is not None:
                top.append(to_json(self._scored(scores.top)))
            if requested is not None:
                requested.append(to_json(self._scored(scores.requested)))
        return {name: Raw(b"[%b]" % b",".join(positions)) for name, positions in written.items()}

    def _scored(
        self, pairs: Sequence[tuple[int, float | None]]
    ) -> list[tuple[float | None, int, str | None]]:
        words = self._vocabulary
        return [
            (logprob, token, words.token_bytes(token).decode(errors="replace") if words else None)
            for token, logprob in pairs
        ]


def _finish_reason(choice: Choice) -> dict[str, Any] | None:
    match choice.finish:
        case "stop":
            return {"type": "stop", "matched": choice.matched}
        case "length":
            return {"type": "length", "length": len(choice.ids)}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        case None:
            return None
