"""The first replies of an engine, which compile its kernels. No user should wait for those."""

import asyncio
import gc
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from scheduler_bridge.engines.embedded.relay import POLL_S, Backend
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.errors import StartupError
from scheduler_bridge.protocol import ID_DTYPE, EngineInfo, Sampling, Submit

PROMPT_TOKENS = 64
REPLY_TOKENS = 4


def own_request(ids: Sequence[int], sampling: Sampling, **fields: Any) -> Start:
    """A request that no gateway sent. Its salt keeps it out of the prefixes that users share."""
    name = uuid.uuid4().hex
    return Start(Submit(id=name, sampling=sampling, cache_salt=name, **fields), np.array(ids, ID_DTYPE))


async def warm_up(backend: Backend, info: EngineInfo) -> None:
    """A greedy and a sampled reply on every rank. It has no deadline, but ends if the engine dies."""
    ids = [at % info.vocab_size for at in range(min(PROMPT_TOKENS, info.max_prompt_tokens))]
    length = min(REPLY_TOKENS, info.context_length - len(ids))

    async def on_rank(rank: int | None) -> None:
        for temperature, top_p in ((0, 1), (1, 0.95)):
            sampling = Sampling(length, temperature=temperature, top_p=top_p, ignore_eos=True)
            async for output in backend.generate(own_request(ids, sampling, rank=rank), frozenset()):
                if output.error:
                    raise StartupError(f"the engine failed its first request: {output.error}")

    replies = asyncio.gather(*map(on_rank, range(info.ranks) if info.ranks > 1 else [None]))
    try:
        while not (await asyncio.wait([replies], timeout=POLL_S))[0]:
            if cause := await backend.cause_of_death():
                raise StartupError(cause)
        replies.result()
    finally:
        replies.cancel()
    # A full collection would walk every object that the engine's imports made, while all streams wait.
    gc.collect()
    gc.freeze()
