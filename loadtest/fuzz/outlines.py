"""The shortcuts for large bodies: decoding in two steps, and finding `model`, equal the ordinary decoder."""

import asyncio
import json
from contextlib import suppress

import msgspec

from gateway.admission import model_name, outline
from gateway.admission.decoding import decode_body
from gateway.admission.values import PART_LIMIT
from gateway.conversation.request import ConversationRequest
from gateway.errors import RequestError
from gateway.history.reading import split
from loadtest.fuzz.requests import KINDS, WORDS, seeds
from loadtest.fuzz.target import Target, chance_of, changed


class Named(msgspec.Struct):
    model: str | None = None


_decode_named = msgspec.json.Decoder(Named).decode
_loop = asyncio.new_event_loop()


def check(data: bytes) -> None:
    if _repeats_a_key(data):  # the ordinary decoder checks both values, and the shortcuts read only one
        return
    for kind in KINDS:
        ordinary = _decoded(kind, data)
        with changed(outline, PART_LIMIT=PART_LIMIT._replace(harmless_bytes=0)):
            outlined = _decoded(kind, data)
        assert outlined == ordinary, f"{kind.__name__}:\n{outlined!a}, and ordinarily\n{ordinary!a}"
    with changed(model_name, REACHES_BYTES=(chance_of(data).randint(1, 200), 1024)):
        found = _loop.run_until_complete(model_name.model_name(data))
    with suppress(RequestError):
        assert found == decode_body(_decode_named, data)[0].model


def _decoded(kind: type[ConversationRequest], body: bytes) -> str | None:
    """None for a refusal. Of several errors, the two ways may name different ones."""
    try:
        return msgspec.json.encode(split(kind, body)[0]).decode(errors="replace")
    except RequestError:
        return None


def _repeats_a_key(body: bytes) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        pairs = json.loads(body.decode("utf-8-sig", "replace"), object_pairs_hook=tuple, strict=False)
        return len(dict(pairs)) < len(pairs)
    return False


TARGET = Target(check, seeds, (*WORDS, '"model":"other",'), is_json=True)
