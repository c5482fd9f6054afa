# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""`ops` in Triton. Grids depend on the row count alone, and loops end at a length that is read from
device memory, so a replayed graph does only the work that the real context needs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.ops import Past

SCORE = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
PICK = {"BLOCK": 4096, "num_warps": 8}
ATTEND = {"BLOCK": 64, "num_warps": 8, "num_stages": 2}
# At V4's widths that takes 193 KiB of shared memory on Hopper, and more on Blackwell. This takes 96.
ATTEND_ELSEWHERE = {"BLOCK": 32, "num_warps": 8, "num_stages": 1}
# Exact float32 products take minutes to compile in larger blocks.
FLOAT32 = {"BLOCK": 16, "num_warps": 8, "num_stages": 1}
SCORE_PROGRAMS_PER_ROW = 4


@triton.jit
def _locate(Pages, number, valid, PER_PAGE: tl.constexpr):
    """The rows of a sequence's entries in the shared table, or -1."""
    page = tl.load(Pages + number // PER_PAGE, valid, 0)
    return tl.where(valid, page * PER_PAGE + number % PER_PAGE, -1)


# A tile may start at any row, which must not compile another variant in mid-service.
@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["Slot", "Visible"])
def _score(Q, Weights, Keys, Table, Slot, Visible, Logits, width, table_width,
           H: tl.constexpr, D: tl.constexpr, PER_PAGE: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)  # rows * width passes 2**31
    count = tl.load(Visible + row)
    heads, dims = tl.arange(0, H), tl.arange(0, D)
    q = tl.load(Q + (row * H + heads[None, :]) * D + dims[:, None])
    weights = tl.load(Weights + row * H + heads)
    Table += tl.load(Slot + row) * table_width
    for start in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        index = _locate(Table, at, at < count, PER_PAGE)
        keys = tl.load(Keys + index[:, None] * D + dims[None, :], at[:, None] < count, 0.0)
        per_head = tl.maximum(tl.dot(keys, q, input_precision="ieee"), 0.0)
        tl.store(Logits + row * width + at, tl.sum(per_head * weights[None, :], 1), at < count)


def score(q: Tensor, weights: Tensor, past: Past, logits: Tensor) -> None:
    rows, heads, dim = q.shape
    _score[rows, SCORE_PROGRAMS_PER_ROW](
        q, weights, past.entries, past.page_table, past.slot, past.visible, logits,
        logits.shape[1], past.page_table.shape[1], heads, dim, past.per_page,
        **(FLOAT32 if q.dtype == torch.float32 else SCORE),
    )  # fmt: skip


@triton.jit
def _ranks(Row, at, count):
    """Floats as unsigned integers of the same order; 0, below every number, past `count`."""
    bits = tl.load(Row + at, at < count, 0.0).to(tl.int32, bitcast=True)
    ranks = bits ^ ((bits >> 31) | -0x80000000)
    return tl.where(at < count, tl.where(ranks == 0, 1, ranks), 0).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize_on_alignment=["Visible"])
def _pick(Logits, Visible, Picks, width, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(Visible + row)
    Logits += row * width
    Picks += row * K
    lanes = tl.arange(0, BLOCK)
    if count <= K:
        first = tl.arange(0, K)
        tl.store(Picks + first, tl.where(first < count, first, -1))
    else:
        # Build the K-th largest rank bit by bit; stop early once exactly K reach the floor.
        floor = tl.zeros((), tl.uint32)
        bit = tl.full((), 0x80000000, tl.uint32)
        reaching = count
        above = 0  # how many reached the last trial that was too high
        while (bit != 0) & (reaching != K):
            hits = tl.zeros((BLOCK,), tl.int32)
            for start in range(0, count, BLOCK):
                hits += (_ranks(Logits, start + lanes, count) >= (floor | bit)).to(tl.int32)
            total = tl.sum(hits)
            floor = tl.where(total >= K, floor | bit, floor)
            reaching = tl.where(total >= K, total, reaching)
            above = tl.where(total >= K, above, total)
            bit >>= 1
        ties_left = tl.where(reaching == K, K, K - above)  # ties go to the earliest columns
        written = 0
        for start in range(0, count, BLOCK):
            ranks = _ranks(Logits, start + lanes, count)
            tied = (ranks == floor).to(tl.int32)
            take = ((ranks > floor) | ((tied != 0) & (tl.cumsum(tied) <= ties_left))).to(tl.int32)
            tl.store(Picks + written + tl.cumsum(take) - 1, start + lanes, take != 0)
            written += tl.sum(take)
            ties_left -= tl.sum(tied)


def pick(logits: Tensor, visible: Tensor, picks: Tensor) -> None:
    _pick[(len(logits),)](logits, visible, picks, logits.shape[1], picks.shape[1], **PICK)


@triton.jit
def _absorb(q, Rows, index, top, total, acc, D: tl.constexpr):
    """One step of online softmax over the rows `index` of a table."""
    seen = index >= 0
    kv = tl.load(Rows + index[:, None] * D + tl.arange(0, D)[None, :], seen[:, None], 0.0)
    scores = tl.dot(q, tl.trans(kv), input_precision="ieee") * D**-0.5
    scores = tl.where(seen[None, :], scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    decay, p = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
    acc = tl.dot(p.to(kv.dtype), kv, acc * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(p, 1), acc


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["Slot"])
def _attend(Q, Sinks, Recent, Window, Picks, Out, Entries, Table, Slot, Visible, table_width,
            PER_PAGE: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, K: tl.constexpr,
            BLOCK_H: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads, lanes = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK)
    cells = (row * H + heads[:, None]) * D + tl.arange(0, D)[None, :]
    q = tl.load(Q + cells)
    top = tl.load(Sinks + heads)  # the sink is the first logit, and its value is zero
    total = tl.full((BLOCK_H,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_H, D), tl.float32)
    for start in range(0, SPAN, BLOCK):
        index = tl.load(Window + row * SPAN + start + lanes, start + lanes < SPAN, -1)
        top, total, acc = _absorb(q, Recent, index, top, total, acc, D)
    if Entries is not None:
        Table += tl.load(Slot + row) * table_width
        count = tl.load(Visible + row)
        if Picks is not None:
            count = tl.minimum(count, K)
        for start in range(0, count, BLOCK):
            number = start + lanes
            valid = number < count
            if Picks is not None:
                number = tl.load(Picks + row * K + number, valid, 0)
            top, total, acc = _absorb(q, Entries, _locate(Table, number, valid, PER_PAGE), top, total, acc, D)
    tl.store(Out + cells, acc / total[:, None])


def _attend_launch(q: Tensor) -> tuple[int, dict[str, int]]:
    """The heads of one program, and its launch options."""
    if q.dtype == torch.float32:
        return 16, FLOAT32
    if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9:
        return 64, ATTEND
    return 32, ATTEND_ELSEWHERE


def attend(
    q: Tensor, sinks: Tensor, recent: Tensor, window: Tensor, past: Past | None, picks: Tensor | None
) -> Tensor:
    rows, heads, dim = q.shape
    most_heads, launch = _attend_launch(q)
    block_heads = min(most_heads, heads)
    far = (
        (past.entries, past.page_table, past.slot, past.visible, past.page_table.shape[1], past.per_page)
        if past
        else (None, None, None, None, 0, 0)
    )
    out = torch.empty_like(q)
    _attend[rows, heads // block_heads](
        q, sinks, recent, window, picks, out, *far,
        heads, dim, window.shape[1], 0 if picks is None else picks.shape[1], block_heads,
        **launch,
    )  # fmt: skip
    return out
