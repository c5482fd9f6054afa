"""A body on each API, through parsing, rendering and tokenizing.

It fails only with a `RequestError`. Read in parts, or resumed after like bodies, it gives the same ids or
error as when it is read whole and cold. What a Responses reply repeats of it is JSON.
"""

import asyncio
import json
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import msgspec

from gateway.api.responses.echo import echo
from gateway.api.responses.options import RefersToStored
from gateway.api.responses.request import ResponsesRequest
from gateway.conversation.request import ConversationRequest
from gateway.conversation.turns import Defaults
from gateway.errors import RequestError
from gateway.history import cache as history
from gateway.history import heads
from gateway.history.cache import HistoryCache
from gateway.history.reading import split
from gateway.history.spans import offset_in
from gateway.http.exchange import to_json
from gateway.observe.record import Record
from gateway.preprocess import render, resume, tokenize
from gateway.preprocess.parse import parse
from gateway.preprocess.preprocessor import Preprocessor
from gateway.prompt.template import Template, load_template
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow
from loadtest.fuzz.mutating import JsonMutator
from loadtest.fuzz.requests import KINDS, WORDS, seeds
from loadtest.fuzz.target import Target, chance_of, changed
from loadtest.v4_folder import v4_folder
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Sampling

NO_SHADOW = Shadow(0, lambda kind, matched: None)
_CLOSE_POSITIONS = history.positions(8)
_EDITOR = JsonMutator(seeds())


@cache
def _model() -> tuple[Encoder, list[Template], asyncio.AbstractEventLoop]:
    files = ModelFiles(v4_folder("v41"))  # its tokenizer has every dialect's tokens
    templates = [load_template(files, "v32"), load_template(files, "v4"), load_template(files, "v41")]
    return Encoder(files, backend="auto", shadow=NO_SHADOW), templates, asyncio.new_event_loop()


def check(data: bytes) -> None:
    rng, (encoder, templates, loop) = chance_of(data), _model()
    template = rng.choice(templates)
    for kind in KINDS:
        model = Preprocessor(template, Defaults(thinking=True), encoder, HistoryCache(2**24), NO_SHADOW)
        loop.run_until_complete(_compare(model, kind, data, rng))


async def _compare(
    model: Preprocessor, kind: type[ConversationRequest], body: bytes, rng: random.Random
) -> None:
    with changed(resume, MIN_REMEMBERED_BYTES=2**40), changed(tokenize, MIN_PARTED_BYTES=2**40):
        cold = await _read(model, kind, body)
    with (
        changed(resume, MIN_REMEMBERED_BYTES=0),
        changed(history, POSITIONS=_CLOSE_POSITIONS),
        changed(heads, MIN_TOOLS_BYTES=0),
        changed(render, MIN_HEAD_BYTES=0, MAX_PART_BYTES=1),
        changed(tokenize, MIN_PARTED_BYTES=rng.choice([0, 2**40, 2**40])),
    ):
        for earlier in _earlier_bodies(kind, body, rng):
            await _read(model, kind, earlier)
        warm = await _read(model, kind, body)
    assert warm == cold, f"{kind.__name__} in {model.template.name}:\n{warm!a}, and cold\n{cold!a}"


def _earlier_bodies(kind: type[ConversationRequest], body: bytes, rng: random.Random) -> Iterator[bytes]:
    """The body without its last messages, and perhaps with an edit."""
    with suppress(RequestError):
        request, source = split(kind, body)
        if ends := [offset_in(source, item) + len(item) for item in request.items()]:
            earlier = body[: rng.choice(ends)] + body[ends[-1] :]
            yield rng.choice([earlier, _EDITOR.mutate(earlier, rng) or earlier])


async def _read(model: Preprocessor, kind: type[ConversationRequest], body: bytes) -> object:
    record = Record("fuzz")
    try:
        parsed = await parse(model, kind, body, resume.resume(model, kind, body, "key"))
        prompt = await tokenize.tokenize(model, render.render(model, parsed), record, 2**20)
        resume.remember(model, prompt, record)
        request, setup, ending = prompt.request, prompt.setup, prompt.notes.ending
        request.sampling()
        constraint = model.template.constraint(setup) if setup.is_constrained else None
        if isinstance(request, ResponsesRequest):
            json.loads(to_json(echo("m", request, setup, Sampling(max_tokens=1))).decode())
    except (RequestError, RefersToStored) as error:
        to_json(str(error))
        return repr(error)
    options = setup, constraint, ending.in_reasoning, ending.in_block, prompt.notes.continue_final
    return msgspec.json.encode(options), prompt.ids.tobytes()


TARGET = Target(check, seeds, WORDS, is_json=True)
