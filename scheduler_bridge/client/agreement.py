"""Which of one model's schedulers may serve it. The same vocabulary does not make the same model."""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler_bridge.protocol import Shape


class Heard(NamedTuple):
    """What is known of one scheduler."""

    shape: Shape  # as it last said; empty if it has not answered yet, or is too old to say
    is_connected: bool


def difference(shape: Shape, expected: Shape) -> str:
    """Empty if they agree. A key that only one of them has is no difference."""
    keys = [key for key in expected if shape.get(key, expected[key]) != expected[key]]
    return ", ".join(f"{key} is {shape[key]!s:.40}, not {expected[key]!s:.40}" for key in keys[:3])


def any_matches(own: Shape, schedulers: Sequence[Heard]) -> bool:
    """One that has shown the gateway's model counts while it is down: no other model may stand in for it."""
    return any((each.shape or each.is_connected) and not difference(each.shape, own) for each in schedulers)


def why_left_out(own: Shape, schedulers: Sequence[Heard]) -> list[str]:
    """A reason for each scheduler, empty for those to use.

    These are the ones that match `own`, the gateway's model. If none does, they are the first that is
    connected and those that agree with it.
    """
    agreed = dict(own) if any_matches(own, schedulers) else {}
    reasons = []
    for shape, is_connected in schedulers:
        differs = difference(shape, agreed)
        reasons.append(differs and f"it is left out, because it runs another model: its {differs}")
        if is_connected and not differs:
            agreed |= shape
    return reasons
