"""Keeping a request's label, the client's `rid`, unique among schedulers that each know only their own."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack

from scheduler_bridge.client.link import Link
from scheduler_bridge.protocol import RpcResult, Submit

TIMEOUT_S = 0.5


async def is_label_in_use(request: Submit, links: Iterable[Link]) -> bool:
    """Whether another request of the same owner has it. A scheduler that is silent or too old says no.

    Ask once the request has been accepted. Of two that race, at least one then sees the other.
    """
    arguments = {"owner": request.owner, "label": request.label, "group": request.group}
    with ExitStack() as stack:
        answers = [
            stack.enter_context(link.calling("label_in_use", **arguments))
            for link in links
            if link.welcome and not link.lagging
        ]
        if answers:
            await asyncio.wait(answers, timeout=TIMEOUT_S)
    results = (answer.result() for answer in answers if answer.done())
    return any(isinstance(result, RpcResult) and result.value for result in results)
