"""Attention over pages, which transformers' models call in place of their own.

The model sees one packed row of tokens and no cache. Attention is the only place where tokens meet,
so it alone has to know which rows belong together and where their past is kept.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from scheduler_bridge.engines.builtin.model import Chunk

NAME = "forebay"
PAGE_TOKENS = 16
MAX_GROUP_TOKENS = 2**16  # bounds the keys and values gathered for one call
UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "indices")


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [heads, cells, dim]; a cell holds one token
    values: Tensor
    window: int | None

    def resized(self, pages: int) -> "LayerCache":
        keys, values = (
            old.new_empty(len(old), pages * PAGE_TOKENS, old.shape[2]) for old in (self.keys, self.values)
        )
        return LayerCache(keys, values, self.window)


class Group:
    """Chunks of one length that attend in one call, their contexts padded to the longest."""

    def __init__(self, members: Sequence[tuple[Chunk, int]], device: torch.device) -> None:
        steps, width = np.arange(len(members[0][0].ids)), max(chunk.end for chunk, _ in members)
        # Padding repeats the last cell: unwritten memory may hold NaN, which no mask removes.
        cells = [_cells(chunk, np.minimum(np.arange(width), chunk.end - 1)) for chunk, _ in members]
        self.cells = torch.from_numpy(np.stack(cells)).to(device)  # [chunks, width]
        self.rows = torch.from_numpy(np.stack([row + steps for _, row in members])).to(device)
        self._positions = torch.from_numpy(np.stack([chunk.start + steps for chunk, _ in members])).to(device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """[chunks, length, width] 0 where a token may look, and -inf elsewhere."""
        if window not in self._masks:
            columns, own = torch.arange(self.cells.shape[1], device=like.device), self._positions[..., None]
            hidden = columns > own if window is None else (columns > own) | (columns <= own - window)
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


class PackedStep:
    """One forward pass. A layer that `layers` lacks is added, with `pages` pages."""

    def __init__(
        self, chunks: Sequence[Chunk], layers: list[LayerCache], pages: int, device: torch.device
    ) -> None:
        self._layers, self._pages, self._calls = layers, pages, 0
        cells = [_cells(chunk, np.arange(chunk.start, chunk.end)) for chunk in chunks]
        self._new_cells = torch.from_numpy(np.concatenate(cells)).to(device)
        self._groups = [Group(members, device) for members in _group(chunks)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """[heads, tokens, dim] each, to [tokens, heads, dim]."""
        if self._calls == len(self._layers):
            self._layers.append(LayerCache(key, value, window).resized(self._pages))
        layer = self._layers[self._calls]
        self._calls += 1
        layer.keys.index_copy_(1, self._new_cells, key)
        layer.values.index_copy_(1, self._new_cells, value)

        kv_heads, sharing = len(key), len(query) // len(key)
        out = query.new_empty(query.shape[1], len(query), value.shape[2])
        for group in self._groups:
            # The batch is (key head, chunk), so that queries share their keys without a copy.
            q = torch.unflatten(query[:, group.rows], 0, (kv_heads, sharing)).transpose(1, 2).flatten(0, 1)
            k, v = (
                table.index_select(1, group.cells.flatten())
                .view(len(q), 1, -1, table.shape[2])
                .expand(-1, sharing, -1, -1)
                for table in (layer.keys, layer.values)
            )
            mask = group.mask(window, q).expand(kv_heads, -1, -1, -1).flatten(0, 1)[:, None]
            heads = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            out[group.rows] = torch.unflatten(heads, 0, (kv_heads, -1)).permute(1, 3, 0, 2, 4).flatten(2, 3)
        return out


def _cells(chunk: Chunk, positions: np.ndarray) -> np.ndarray:
    cells: np.ndarray = (
        np.asarray(chunk.pages)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    )
    return cells


def _group(chunks: Sequence[Chunk]) -> Iterator[list[tuple[Chunk, int]]]:
    """Each chunk with its first row. Single tokens go together while padding at most doubles the work."""
    rows = accumulate((len(chunk.ids) for chunk in chunks), initial=0)
    singles: list[tuple[Chunk, int]] = []
    for chunk, row in sorted(zip(chunks, rows, strict=False), key=lambda pair: pair[0].end):
        if len(chunk.ids) > 1:
            yield [(chunk, row)]
            continue
        if singles and (chunk.end > 2 * singles[0][0].end or chunk.end * len(singles) > MAX_GROUP_TOKENS):
            yield singles
            singles = []
        singles.append((chunk, row))
    if singles:
        yield singles


# Not every model passes keyword arguments down to its attention.
current_step: ContextVar[PackedStep] = ContextVar("current_step")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for name in UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("its attention has a mask of its own")
    scale, window = options.get("scaling"), options.get("sliding_window")
    return current_step.get().attend(query[0], key[0], value[0], scale, window)[None], None


AttentionInterface.register(NAME, _attention)
