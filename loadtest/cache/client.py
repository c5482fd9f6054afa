"""Plays tasks over HTTP, as token ids on `/generate`, which Forebay and SGLang's own server both have."""

import asyncio
import time

import aiohttp
import numpy as np
import orjson

from loadtest.cache.results import Result, Turn
from loadtest.cache.workloads import Scale, Task, system_tokens

ORDINARY_IDS = (1000, 40_000)


async def take_turn(
    http: aiohttp.ClientSession, kind: str, ids: list[int], reply_tokens: int
) -> tuple[Turn, list[int]]:
    sampling = {"max_new_tokens": reply_tokens, "ignore_eos": True, "temperature": 0}
    body = orjson.dumps({"input_ids": ids, "sampling_params": sampling, "stream": True})
    started, first_token_s, last = time.monotonic(), 0.0, b""
    async with http.post("/generate", data=body, headers={"content-type": "application/json"}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                first_token_s, last = first_token_s or time.monotonic() - started, line
    reply = orjson.loads(last.removeprefix(b"data: "))
    if len(reply.get("output_ids", ())) != reply_tokens:
        raise RuntimeError(f"a reply is not whole: {last[:300]!r}")
    return Turn(kind, len(ids), reply["meta_info"]["cached_tokens"], first_token_s), reply["output_ids"]


async def play(url: str, tasks: list[Task], scale: Scale) -> Result:
    system = np.random.default_rng(0).integers(*ORDINARY_IDS, system_tokens(scale)).tolist()
    result, started = Result(), time.monotonic()

    async def perform(http: aiohttp.ClientSession, number: int, task: Task) -> None:
        random, ids = np.random.default_rng([1, number]), list(system)
        for pause_s, new_tokens in zip([task.start_s, *task.pauses_s], task.new_tokens, strict=True):
            await asyncio.sleep(pause_s)
            ids += random.integers(*ORDINARY_IDS, new_tokens).tolist()
            turn, reply = await take_turn(http, task.kind, ids, scale.reply_tokens)
            result.turns.append(turn)
            ids += reply
        result.tasks_s.append(time.monotonic() - started - task.start_s)

    # A connection of its own for each turn, because SGLang's server closes idle ones after 5 s.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        await asyncio.gather(*(perform(http, number, task) for number, task in enumerate(tasks)))
    result.duration_s = time.monotonic() - started
    return result
