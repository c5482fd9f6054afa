"""What the scheduler and its grammar processes say to each other."""

from typing import NamedTuple

from msgspec import Struct

from scheduler_bridge.protocol import Constraint

# A process says STARTED first, so that one which never ran is not taken for one that passed its budget.
# Every later answer is DONE and its result, or FAILED and a reason.
STARTED, DONE, FAILED = b"S", b"D", b"F"
PATIENCE_S = 600  # for any answer, by the clock: a frozen process uses none of its budget


class Budget(NamedTuple):
    """Times are CPU seconds, so a busy machine refuses no grammar that an idle one takes."""

    compile_s: float = 120
    mask_s: float = 1
    memory_bytes: int = 4 * 2**30


class CompileJob(Struct):
    constraint: Constraint
    budget: Budget
