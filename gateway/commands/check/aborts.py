"""The check that a request gives up its slot: when it is aborted by name, and when its client leaves."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from gateway.commands.check.deployment import Deployment, new_salt
from gateway.commands.check.results import Failed, Finding

REPLY_TOKENS = 8192  # more than an engine writes while the check waits
WAIT_S = 3


def abort(deployment: Deployment) -> Finding:
    # This half also shows that a running request is found, without which the other half would prove nothing.
    with _long_reply(deployment) as rid:
        if not deployment.abort(rid):
            raise Failed(
                "a long reply was no longer running when its first token arrived",
                "turn off response buffering in the proxy in front of the gateway, and give every gateway "
                "all schedulers",
            )
    with _long_reply(deployment) as rid:
        pass
    # The schedulers can be asked only once, because asking aborts the request too.
    time.sleep(WAIT_S)
    if deployment.abort(rid):
        raise Failed(
            f"the request still held its slot {WAIT_S} s after its client had left",
            "have the proxy in front of the gateway close its own connection when the client does",
        )
    return Finding("a client that left freed its slot")


@contextmanager
def _long_reply(deployment: Deployment) -> Iterator[str]:
    """The rid of a reply that has begun. The client leaves at the end of the block."""
    rid = f"check-{new_salt()}"
    fields = {"prompt": "Count: 1, 2, 3,", "max_tokens": REPLY_TOKENS, "ignore_eos": True, "rid": rid}
    with closing(deployment.events("/v1/completions", **fields)) as events:
        next(events)
        yield rid
