"""DeepSeek V4 models with seeded random weights, for tests and benchmarks."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config

from loadtest.v4_folder import v4_folder
from scheduler_bridge.engines.builtin.v4.cache import C4, C128

# Every kind of attention and router. Fields not named keep transformers' defaults, which are V4-Flash's.
FLASH: dict[str, Any] = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", C4, C128, C4],
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "n_routed_experts": 16,
}
TINY: dict[str, Any] = FLASH | {
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 16,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    # With few heads ReLU zeroes whole scores, and transformers breaks those ties arbitrarily.
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 16,
    "swiglu_limit": 1.5,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}


@torch.no_grad()
def seeded_v4(fields: dict[str, Any], device: str = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    """transformers starts sinks, biases and the hash table at zero, which would hide mistakes."""
    torch.manual_seed(0)
    config = DeepseekV4Config(**fields, rope_parameters=dict(YARN))
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")  # type: ignore[no-untyped-call]
    for name, value in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(value), config.n_routed_experts, device=device).argsort()
            value.copy_(order[:, : value.shape[1]])
        elif name.endswith(("norm.weight", "scale")):
            value.normal_(1, 0.1)
        elif name.endswith("correction_bias"):
            value.normal_(0, 0.1)
        elif value.ndim == 1 or name.endswith(("position_bias", "embed_tokens.weight")):
            value.normal_()
        else:
            value.normal_(0, value.shape[-1] ** -0.5)
    return model.eval().requires_grad_(False)


def save_checkpoint(model: Any, folder: Path) -> Path:
    """A folder to serve, with V4's tokenizer."""
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(v4_folder() / name, folder)
    return folder
