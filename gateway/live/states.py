"""What each request that has no token yet is waiting for. Only its scheduler knows."""

import asyncio
from collections.abc import Iterable

import msgspec

from gateway.live.board import LiveRequest
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.link import Link

PATIENCE_S = 1.0


async def ask_schedulers(requests: Iterable[LiveRequest], links: Iterable[Link]) -> None:
    """Replace the state "waiting" with the scheduler's word, such as "queued" or "prefill".

    Any word is passed on. A request stays "waiting" if its scheduler is too old to say, or does not answer.
    """
    waiting = [request for request in requests if request.state == "waiting"]
    addresses = {request.scheduler for request in waiting}
    answers = await asyncio.gather(*(_states(link) for link in links if link.address in addresses))
    states = {wire_id: state for answer in answers for wire_id, state in answer.items()}
    for request in waiting:
        request.state = states.get(request.wire_id or "", request.state)


async def _states(link: Link) -> dict[str, str]:
    try:
        async with asyncio.timeout(PATIENCE_S):
            return msgspec.convert(await link.call("states"), dict[str, str])
    except (NotAccepted, TimeoutError, msgspec.ValidationError):
        return {}
