"""DeepSeek V4's forward pass, with static shapes and no host syncs, so that a graph can hold it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as cached
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.attention import Attention
from scheduler_bridge.engines.builtin.v4.batch import Batch
from scheduler_bridge.engines.builtin.v4.cache import Cache
from scheduler_bridge.engines.builtin.v4.experts import moe
from scheduler_bridge.engines.builtin.v4.indexer import Indexer
from scheduler_bridge.engines.builtin.v4.weights import Weights


def forward(w: Weights, batch: Batch, cache: Cache, indexer: Indexer, max_context: int) -> Tensor:
    """[rows, hidden]. Shapes depend on the batch's layout and `max_context` alone."""
    attention = Attention(w, batch, cache, indexer, max_context)
    streams = w["embed_tokens.weight"][batch.ids][:, None].repeat(1, w.config.hc_mult, 1)
    for number, state in enumerate(cache.layers):
        p = f"layers.{number}."
        attend = partial(attention, p + "self_attn.", state=state)
        streams = _hyper_connect(w, p + "attn_hc.", p + "input_layernorm", attend, streams)
        experts = partial(moe, w, p + "mlp.", ids=batch.ids)
        streams = _hyper_connect(w, p + "ffn_hc.", p + "post_attention_layernorm", experts, streams)
    wide = streams.float()
    gates = _project(w, wide, w["hc_head.hc_fn"]) * w["hc_head.hc_scale"] + w["hc_head.hc_base"]
    return w.norm("norm", _collapse(w, gates, wide))


def _hyper_connect(
    w: Weights, p: str, norm: str, block: Callable[[Tensor], Tensor], streams: Tensor
) -> Tensor:
    """Collapse the [rows, streams, hidden] residuals into a block's input, and mix its output back in."""
    count, wide = w.config.hc_mult, streams.float()
    sizes = [count, count, count * count]
    projected = _project(w, wide, w[p + "fn"]).split_with_sizes(sizes, 1)
    parts = zip(projected, w[p + "scale"], w[p + "base"].split_with_sizes(sizes), strict=True)
    before, after, affinities = (part * scale + base for part, scale, base in parts)
    with _branch(w.device) as join:
        mix = _sinkhorn(w, affinities.view(-1, count, count))
        gates = (2 * after.sigmoid()).to(w.dtype)
    x = w.norm(norm, _collapse(w, before, wide))
    del wide  # large, and would add to the block's own peak
    x = block(x)
    join()
    return (mix.mT @ streams).addcmul_(gates[..., None], x[:, None])


def _project(w: Weights, wide: Tensor, projection: Tensor) -> Tensor:
    # Normalizing after the projection spares a second [rows, streams * hidden] float32 tensor.
    flat = wide.flatten(1)
    mean_square = torch.linalg.vector_norm(flat, dim=1, keepdim=True) ** 2 / flat.shape[1]
    return F.linear(flat, projection) * torch.rsqrt(mean_square + w.config.rms_norm_eps)


def _collapse(w: Weights, gates: Tensor, wide: Tensor) -> Tensor:
    shares: Tensor = gates.sigmoid() + w.config.hc_eps
    return (shares[:, None] @ wide)[:, 0]


def _sinkhorn(w: Weights, affinities: Tensor) -> Tensor:
    """[rows, streams, streams] whose rows and columns each sum to about one."""
    eps: float = w.config.hc_eps
    mix = affinities.softmax(-1) + eps
    for step in range(2 * w.config.hc_sinkhorn_iters - 1):  # columns, rows, ..., columns
        mix = mix / (mix.sum(1 + step % 2, keepdim=True) + eps)
    return mix.to(w.dtype)


@contextmanager
def _branch(device: torch.device) -> Iterator[Callable[[], None]]:
    """In a graph, the body runs beside what follows it, until `join`. Its inputs must live until then.

    Sinkhorn's tiny kernels are half of a step's launches, and leave the GPU nearly empty. An eager step
    gains nothing from this, because it waits for the host.
    """
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        yield lambda: None
        return
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield partial(main.wait_stream, side)


@cached
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
