"""An attached engine's stream gives the same events in any chunking, and loses none that is whole."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

import orjson

from loadtest.fuzz.target import Target, chance_of, in_chunks
from scheduler_bridge.engines.attached.client import ErrorAnswer, read_events

_EVENT = re.compile(rb"^data: ?(\{.*)\n", re.MULTILINE)
_loop = asyncio.new_event_loop()


def check(data: bytes) -> None:
    expected, has_failed = [], False
    for json in _EVENT.findall(data):
        try:
            has_failed = bool((event := orjson.loads(json)).get("error"))
        except ValueError:
            has_failed = True
        if has_failed:
            break
        expected.append(event)
    assert _loop.run_until_complete(_read(in_chunks(data, chance_of(data)))) == (expected, has_failed)


async def _read(chunks: list[bytes]) -> tuple[list[object], bool]:
    async def arriving() -> AsyncGenerator[bytes, None]:
        for chunk in chunks:
            yield chunk

    events = []
    try:
        async with aclosing(arriving()) as stream:
            async for event in read_events(stream):
                events.append(event)
    except ErrorAnswer as error:
        assert type(error.status) is int and str(error).encode()
        return events, True
    except orjson.JSONDecodeError:
        return events, True
    return events, False


def seeds() -> list[bytes]:
    return [
        b'data: {"output_ids": [1, 2], "meta_info": {"finish_reason": null}}\n\ndata: [DONE]\n\n',
        b': ping\r\n\r\ndata: {"choices": [{"token_ids": [3]}]}\r\n\r\ndata: {"choices": []}\r\n\r\n',
        b'data: {"error": {"message": "too long", "code": 400}}\n\n',
    ]


TARGET = Target(check, seeds, ("data: ", "\n", '"error":', '"code":', '"message":', '"x"', "[1]", "true,"))
