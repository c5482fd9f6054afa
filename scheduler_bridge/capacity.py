"""Whether a scheduler has room. It decides by this rule, and gateways use it to refuse early."""

from math import ceil

from scheduler_bridge.protocol import Limits, Load


def is_past_share(total: int, own: int, limit: int, owners: int) -> bool:
    """What is full still takes an owner who holds no more than an equal share, so nobody is locked out."""
    return total > limit and own > ceil(limit / owners)


def why_full(limits: Limits, load: Load, owner: str, tokens: int) -> str | None:
    """The limit that one more request of `tokens` would pass, or None if there is room."""
    if load.running_requests < limits.max_running_requests:
        return None
    own_requests, own_tokens = load.queued.get(owner, (0, 0))
    owners = len(load.queued) + (owner not in load.queued)
    for unit, limit, total, own in (
        ("requests", limits.max_queued_requests, load.queued_requests + 1, own_requests + 1),
        ("tokens", limits.max_queued_tokens, load.queued_tokens + tokens, own_tokens + tokens),
    ):
        if is_past_share(total, own, limit, owners):
            return f"the scheduler's queue is full (--max-queued-{unit} is {limit}); try again shortly"
    return None
