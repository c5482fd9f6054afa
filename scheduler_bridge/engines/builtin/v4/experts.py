"""V4's mixture of experts: routed by score or by token id, beside one shared expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.weights import Weights


def _swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def moe(w: Weights, p: str, x: Tensor, ids: Tensor) -> Tensor:
    c, k = w.config, w.config.num_experts_per_tok
    scores = F.softplus(w.linear(p + "gate", x).float()).sqrt()
    if p + "gate.tid2eid" in w:
        chosen = w[p + "gate.tid2eid"][ids]
    else:
        chosen = (scores + w[p + "gate.e_score_correction_bias"]).topk(k).indices
    shares = scores.gather(1, chosen)
    shares = shares * c.routed_scaling_factor / (shares.sum(1, keepdim=True) + 1e-20)

    # Always rows * k pairs, sorted by expert; only the offsets between experts vary.
    experts, order = chosen.flatten().sort(stable=True)
    every = torch.arange(c.n_routed_experts, device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // k], w[p + "experts.gate_up_proj"].mT, offs=ends).chunk(2, 1)
    y = F.grouped_mm(_swiglu(gate, up, c.swiglu_limit), w[p + "experts.down_proj"].mT, offs=ends)
    del gate, up
    # Unsort and sum, because index_add_ would add in a different order on every run.
    y = torch.empty_like(y).index_copy_(0, order, y).view(len(x), k, -1)
    routed: Tensor = (shares.to(w.dtype)[:, None] @ y)[:, 0]

    p += "shared_experts."
    shared = _swiglu(w.linear(p + "gate_proj", x), w.linear(p + "up_proj", x), c.swiglu_limit)
    return routed + w.linear(p + "down_proj", shared)
