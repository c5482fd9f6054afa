"""A checkpoint's weights by name, and the small operations that every block applies with them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KEEP_FLOAT32 = ("_hc.", "hc_head.", "norm.", "sinks", "bias")


class Weights:
    """Holds V4's tensors by name, each in the type in which it is used."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        """`source` is transformers' `DeepseekV4ForCausalLM`."""
        self.config, self.dtype, self.device = source.config, dtype, source.device
        self._tensors: dict[str, Tensor] = {}
        for name, value in source.state_dict().items():
            if value.is_floating_point():
                value = value.to(torch.float32 if any(part in name for part in KEEP_FLOAT32) else dtype)
            self._tensors[name.removeprefix("model.").replace(".scorer.", ".")] = value
        rotary = source.model.rotary_emb  # its frequencies already include YaRN
        self._frequencies = {
            kind: getattr(rotary, f"{kind}_inv_freq").float() for kind in ("main", "compress")
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self[name + ".weight"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight = self[name + ".weight"]
        return F.rms_norm(x.float(), list(weight.shape), weight, self.config.rms_norm_eps).to(self.dtype)

    def turn(self, kind: str, pos: Tensor) -> Tensor:
        """[rows, pairs] RoPE's rotation at each position, as unit complex numbers."""
        angles = pos[:, None].float() * self._frequencies[kind]
        return torch.complex(angles.cos(), angles.sin())


def rotate_(x: Tensor, turn: Tensor) -> Tensor:
    """Interleaved RoPE, in place, on the end of the last dimension."""
    part = x[..., -2 * turn.shape[-1] :]
    pairs = torch.view_as_complex(torch.unflatten(part.float(), -1, (-1, 2)))
    part.copy_(torch.view_as_real(pairs * turn).flatten(-2))
    return x
