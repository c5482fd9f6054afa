"""Prompts that come as text or as ids, alone or in a batch, and ids on their way out."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import anyio
import msgspec
import numpy as np
import orjson

from gateway.admission.decoding import JsonBytes, decode_body
from gateway.admission.token_ids import check_token_ids
from gateway.admission.values import TOKEN_IDS_LIMIT, count_values
from gateway.errors import InvalidRequest
from gateway.generation.generation import MAX_CHOICES
from gateway.http.exchange import Exchange, to_json
from gateway.model import Model
from gateway.services import Services
from gateway.threads import by_size
from scheduler_bridge.protocol import Ids

T = TypeVar("T")
Prompts: TypeAlias = str | Ids | list[int | str | list[int]] | list[Ids]
Row: TypeAlias = tuple[str, str | Ids | list[int]]  # where the request has it, and the prompt

SLICE_IDS = 65_536  # looked at in one go, so that the loop gets the GIL in between
# Text has about 4 bytes for each id, but one id can spell over a hundred.
TEXT_BYTES_PER_ID, MIN_TEXT_BYTES = 8, 4 * 2**20
_MIXED = "mixes ids with prompts; send one list of ids, or a list of prompts"


async def read_request(decoder: Callable[[JsonBytes], T], exchange: Exchange) -> T:
    body = exchange.body

    def read() -> T:
        if len(body) > 2 * TOKEN_IDS_LIMIT.commas:  # a value takes two bytes
            count_values(body, TOKEN_IDS_LIMIT)
        return decode_body(decoder, body)[0]

    return await by_size(len(body), read)


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def rows_of(prompts: Prompts, field: str) -> list[Row]:
    if not is_batch(prompts):
        return [(field, cast("str | list[int]", prompts))]
    if len(prompts) > MAX_CHOICES:
        raise InvalidRequest(f"{field}: a batch of {len(prompts)}; at most {MAX_CHOICES}")
    if any(isinstance(prompt, int) for prompt in prompts):
        raise InvalidRequest(f"{field}: {_MIXED}")
    return [(f"{field}[{index}]", cast("str | list[int]", prompt)) for index, prompt in enumerate(prompts)]


async def to_ids(model: Model, row: Row, *, limit: int, add_special_tokens: bool = True) -> Ids:
    field, prompt = row
    if isinstance(prompt, str):
        return (await model.encoder.encode(prompt, limit=limit, add_special_tokens=add_special_tokens)).ids

    if isinstance(prompt, np.ndarray):
        return check_token_ids(prompt, model.limits.vocab_size, field)

    def check() -> Ids:
        if not all(
            set(map(type, prompt[at : at + SLICE_IDS])) == {int} for at in range(0, len(prompt), SLICE_IDS)
        ):
            raise InvalidRequest(f"{field}: {_MIXED}")
        return check_token_ids(prompt, model.limits.vocab_size, field)

    return await by_size(8 * len(prompt), check)


async def prompts_to_ids(services: Services, model: Model, exchange: Exchange, rows: list[Row]) -> list[Ids]:
    """For generating: each must fit the context."""
    record = exchange.record
    if services.settings.request_log == "prompts":
        record.prompt = "\n".join(prompt for _, prompt in rows if isinstance(prompt, str))
    record.lap("render")
    prompts = []
    for row in rows:
        prompts.append(await to_ids(model, row, limit=model.limits.max_prompt_tokens))
        if len(rows) > 1:
            await anyio.lowlevel.checkpoint()  # many small prompts are one large job
    record.lap("tokenize")
    return prompts


def texts_of(model: Model, rows: list[Ids], skip_special_tokens: bool, field: str) -> list[msgspec.Raw]:
    """What each row of ids spells, as a JSON string. Blocks."""
    limit = max(MIN_TEXT_BYTES, TEXT_BYTES_PER_ID * sum(map(len, rows)))
    texts, size = [], 0
    for ids in rows:
        pieces = [b'"']
        for piece in model.vocabulary.decode_in_pieces(ids, skip_special_tokens):
            pieces.append(to_json(piece)[1:-1])
            if (size := size + len(pieces[-1])) > limit:
                raise InvalidRequest(f"{field}: spells more than {limit} bytes; send fewer ids at a time")
        texts.append(msgspec.Raw(b"".join([*pieces, b'"'])))
    return texts


def ids_json(ids: Ids) -> msgspec.Raw:
    """orjson reads the array itself, and so takes a fifth of the time that a list of integers would."""
    return msgspec.Raw(orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY))
