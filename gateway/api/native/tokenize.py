"""`POST /tokenize` and `/detokenize`."""

from typing import cast

import anyio
import msgspec

from gateway.admission.outline import Outliner
from gateway.admission.token_ids import decoder_with_arrays
from gateway.api.chat.request import ChatRequest
from gateway.api.pipeline import prompt_ids
from gateway.api.token_lists import Prompts, ids_json, is_batch, read_request, rows_of, texts_of, to_ids
from gateway.conversation.parts import NULL
from gateway.errors import InvalidRequest, PromptTooLong
from gateway.http.exchange import Exchange, JsonResponse, Response, to_json
from gateway.model import Model
from gateway.services import Services
from gateway.threads import by_size
from scheduler_bridge.protocol import Ids


class TokenizeRequest(msgspec.Struct):
    prompt: str | list[str] | None = None
    messages: msgspec.Raw = NULL  # with these, the body is that of Chat Completions
    add_special_tokens: bool = True


class DetokenizeRequest(msgspec.Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


_decode_tokenize = Outliner(TokenizeRequest, {"messages": msgspec.Raw}).decode
_decode_detokenize = decoder_with_arrays(DetokenizeRequest, "tokens")


async def tokenize(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode_tokenize, exchange)
    prompts = cast(Prompts, request.prompt)
    if (request.prompt is None) == (request.messages == NULL):
        raise InvalidRequest("prompt: send either `prompt` or `messages`")
    if request.prompt is None:
        rows = [await prompt_ids(model, exchange, ChatRequest)]
    else:
        rows = await _ids(model, prompts, "prompt", request.add_special_tokens)

    def write() -> bytes:
        tokens, counts = [ids_json(ids) for ids in rows], [len(ids) for ids in rows]
        answer = (
            {"tokens": tokens, "count": counts}
            if is_batch(prompts)
            else {"tokens": tokens[0], "count": counts[0]}
        )
        return to_json({**answer, "max_model_len": model.limits.context_length})

    return JsonResponse(await by_size(len(exchange.body), write))


async def detokenize(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode_detokenize, exchange)
    prompts = cast(Prompts, request.tokens)
    rows = await _ids(model, prompts, "tokens", add_special_tokens=False)

    def write() -> bytes:
        texts = texts_of(model, rows, request.skip_special_tokens, "tokens")
        return to_json({"text": texts if is_batch(prompts) else texts[0]})

    return JsonResponse(await by_size(len(exchange.body), write))


async def _ids(model: Model, prompts: Prompts, field: str, add_special_tokens: bool) -> list[Ids]:
    """The limit on tokens is for all rows together."""
    rows, tokens, limit = [], 0, model.limits.max_counted_tokens
    for row in rows_of(prompts, field):
        try:
            rows.append(await to_ids(model, row, limit=limit - tokens, add_special_tokens=add_special_tokens))
        except PromptTooLong as error:
            raise PromptTooLong(tokens + error.tokens, limit) from None
        tokens += len(rows[-1]) if isinstance(row[1], str) else 0
        await anyio.lowlevel.checkpoint()
    return rows
