"""V4's attention: a sliding window, plus compressed entries. C128 sees them all, C4 the indexer's choice."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scheduler_bridge.engines.builtin.v4.batch import Batch
from scheduler_bridge.engines.builtin.v4.cache import Cache, LayerCache, Stream
from scheduler_bridge.engines.builtin.v4.indexer import Indexer
from scheduler_bridge.engines.builtin.v4.ops import Past
from scheduler_bridge.engines.builtin.v4.weights import Weights, rotate_


class Attention:
    """For one step: it holds what all layers share. `p` is always the prefix of a block's weights."""

    def __init__(self, w: Weights, batch: Batch, cache: Cache, indexer: Indexer, max_context: int) -> None:
        self._w, self._batch, self._indexer, self._max_context = w, batch, indexer, max_context
        cache.note_pages(batch)
        self._page_table = cache.page_table
        self._turns = {kind: w.turn(kind, batch.pos) for kind in ("main", "compress")}
        self._window = cache.layers[0].window.lookback(batch, torch.arange(len(batch.ids), device=w.device))

    def __call__(self, p: str, x: Tensor, state: LayerCache) -> Tensor:
        w, c, rows = self._w, self._w.config, len(x)
        turn = self._turns["compress" if state.compressed else "main"]
        latent = w.norm(p + "q_a_norm", w.linear(p + "q_a_proj", x))
        kv = rotate_(w.norm(p + "kv_norm", w.linear(p + "kv_proj", x)), turn)
        recent = state.window.advance(kv, self._batch)
        past = self._compress(p + "compressor.", x, state.compressed) if state.compressed else None
        picks = self._select(p + "compressor.indexer.", x, latent, state.index) if state.index else None

        q = w.linear(p + "q_b_proj", latent).view(rows, -1, c.head_dim)
        q = rotate_(F.rms_norm(q, [c.head_dim], eps=c.rms_norm_eps), turn[:, None])
        out = self._indexer.backend.attend(q, w[p + "sinks"], recent, self._window, past, picks)
        # Values carry their keys' rotation; turning back makes it relative to the query.
        out = rotate_(out, turn[:, None].conj()).view(rows, c.o_groups, -1).transpose(0, 1)
        out = out @ w[p + "o_a_proj.weight"].view(c.o_groups, c.o_lora_rank, -1).mT
        return w.linear(p + "o_b_proj", out.transpose(0, 1).flatten(1))

    def _select(self, p: str, x: Tensor, latent: Tensor, stream: Stream) -> Tensor:
        w, c = self._w, self._w.config
        keys = self._compress(p, x, stream)
        q = w.linear(p + "q_b_proj", latent).view(len(x), c.index_n_heads, -1)
        q = rotate_(q, self._turns["compress"][:, None])
        # The model also scales scores by a positive constant, which cannot change the top k.
        weights = w.linear(p + "weights_proj", x).float()
        return self._indexer.select(q, weights, keys, self._max_context // stream.rate, c.index_topk)

    def _compress(self, p: str, x: Tensor, stream: Stream) -> Past:
        """Append an entry for every group of `rate` tokens that this step completes."""
        w, batch, rate, dim = self._w, self._batch, stream.rate, stream.entries.shape[1]
        raw = torch.cat([w.linear(p + "kv_proj", x), w.linear(p + "gate_proj", x)], 1)
        closers = batch.closers[rate]
        rows = closers.clamp(min=0)
        index = stream.tail.lookback(batch, rows)
        value, gate = stream.tail.advance(raw, batch)[index].float().chunk(2, -1)
        gate = gate + w[p + "position_bias"].repeat(stream.tail.span // rate, 1)
        if stream.overlap:  # the previous group lends its first half, this group its second
            value, gate = (torch.cat([t[:, :rate, :dim], t[:, rate:, dim:]], 1) for t in (value, gate))
        seen = (index >= 0)[..., None]
        pooled = (value.where(seen, 0) * gate.where(seen, -torch.inf).softmax(1)).sum(1)
        number = batch.pos[rows] // rate
        entry = rotate_(w.norm(p + "kv_norm", pooled), w.turn("compress", number * rate))
        home = batch.page[rows] * stream.per_page + number % stream.per_page
        stream.entries.index_copy_(0, home.where(closers >= 0, len(stream.entries) - 1), entry)
        visible = ((batch.pos + 1) // rate).int()
        return Past(stream.entries, self._page_table, stream.per_page, batch.slot, visible)
