"""What each request that gets no tokens is waiting for. Only its scheduler knows."""

import asyncio
from collections.abc import Iterable, Sequence

import msgspec

from gateway.live.board import LiveRequest
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.link import Link

PATIENCE_S = 1.0


async def ask_schedulers(requests: Sequence[LiveRequest], links: Iterable[Link]) -> None:
    """Set each state to the scheduler's word, such as "queued" or "prefill".

    Any word is passed on. A state stays as it is if the scheduler is too old to say, or does not answer.
    """
    addresses = {request.scheduler for request in requests}
    answers = await asyncio.gather(*(_states(link) for link in links if link.address in addresses))
    states = {wire_id: state for answer in answers for wire_id, state in answer.items()}
    for request in requests:
        state = states.get(request.wire_id or "", request.state)
        # A scheduler says "prefill" of all that its engine runs. A reply that has moved can be queued again.
        if (request.state, state) != ("generating", "prefill"):
            request.state = state


async def _states(link: Link) -> dict[str, str]:
    try:
        async with asyncio.timeout(PATIENCE_S):
            return msgspec.convert(await link.call("states"), dict[str, str])
    except (NotAccepted, TimeoutError, msgspec.ValidationError):
        return {}
