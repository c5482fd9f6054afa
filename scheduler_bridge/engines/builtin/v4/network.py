"""DeepSeek V4's forward pass, with static shapes and no host syncs, so that a graph can hold it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.attention import Attention
from scheduler_bridge.engines.builtin.v4.batch import Batch
from scheduler_bridge.engines.builtin.v4.cache import Cache
from scheduler_bridge.engines.builtin.v4.indexer import Indexer
from scheduler_bridge.engines.builtin.v4.weights import Weights


def forward(w: Weights, batch: Batch, cache: Cache, indexer: Indexer, max_context: int) -> Tensor:
    """[rows, hidden]. Shapes depend on the batch's layout and `max_context` alone."""
    attention = Attention(w, batch, cache, indexer, max_context)
    streams = w["embed_tokens.weight"][batch.ids][:, None].repeat(1, w.config.hc_mult, 1)
    for number, state in enumerate(cache.layers):
        p = f"layers.{number}."
        x, post, mix = _collapse(w, p + "attn_hc.", streams)
        x = attention(p + "self_attn.", w.norm(p + "input_layernorm", x), state)
        streams = (mix.mT @ streams).addcmul_(post[..., None], x[:, None])
        x, post, mix = _collapse(w, p + "ffn_hc.", streams)
        x = _moe(w, p + "mlp.", w.norm(p + "post_attention_layernorm", x), batch.ids)
        streams = (mix.mT @ streams).addcmul_(post[..., None], x[:, None])
    wide = streams.float()
    gates = _mixes(w, wide, w["hc_head.hc_fn"]) * w["hc_head.hc_scale"] + w["hc_head.hc_base"]
    return w.norm("norm", ((gates.sigmoid() + w.config.hc_eps)[:, None] @ wide)[:, 0])


def _mixes(w: Weights, wide: Tensor, projection: Tensor) -> Tensor:
    # Scaling after the projection spares a second [rows, streams * hidden] float32 tensor.
    flat = wide.flatten(1)
    mean_square = torch.linalg.vector_norm(flat, dim=1, keepdim=True) ** 2 / flat.shape[1]
    return F.linear(flat, projection) * torch.rsqrt(mean_square + w.config.rms_norm_eps)


def _collapse(w: Weights, p: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A hyper-connection: the block's input, its output gates and the streams' mixing matrix."""
    count, eps = w.config.hc_mult, w.config.hc_eps
    wide, sizes = streams.float(), [count, count, count * count]
    mixes = _mixes(w, wide, w[p + "fn"]).split_with_sizes(sizes, 1)
    parts = zip(mixes, w[p + "scale"], w[p + "base"].split_with_sizes(sizes), strict=True)
    pre, post, mix = (part * scale + base for part, scale, base in parts)
    mix = mix.unflatten(1, (count, count)).softmax(-1) + eps
    for step in range(2 * w.config.hc_sinkhorn_iters - 1):  # columns, rows, ..., columns
        mix = mix / (mix.sum(1 + step % 2, keepdim=True) + eps)
    x = ((pre.sigmoid() + eps)[:, None] @ wide)[:, 0]
    return x, (2 * post.sigmoid()).to(w.dtype), mix.to(w.dtype)


def _swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def _moe(w: Weights, p: str, x: Tensor, ids: Tensor) -> Tensor:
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
