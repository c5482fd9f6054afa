"""A model small enough for a CPU to prefill hundreds of prompts. What it says does not matter."""

import shutil
from pathlib import Path

from loadtest.v4_folder import CACHE
from scheduler_bridge.model_files import ModelFiles


def small_llama(vocabulary: ModelFiles, context_tokens: int) -> Path:
    """One layer of random weights, with another model's tokenizer."""
    folder = CACHE / "models" / "small-llama"
    if not (folder / "model.safetensors").exists():
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        folder.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(vocabulary.folder / name, folder)
        config = LlamaConfig.from_dict(
            {
                "vocab_size": vocabulary.vocab_size,
                "eos_token_id": min(vocabulary.eos_ids),
                "max_position_embeddings": context_tokens,
                "hidden_size": 256,
                "intermediate_size": 3072,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "head_dim": 32,  # SGLang's CPU attention computes cached positions again, so keep it cheap
            }
        )
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    return folder
