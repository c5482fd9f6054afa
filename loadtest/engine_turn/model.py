"""The smallest model that both engines run with a long context: one layer of random weights."""

import shutil
from pathlib import Path

from loadtest.v4_folder import CACHE, v4_folder

CONTEXT_LENGTH = 131_072


def long_model() -> Path:
    folder = CACHE / "models" / "long"
    if not (folder / "model.safetensors").exists():
        from transformers import AutoConfig, AutoModelForCausalLM

        folder.mkdir(parents=True, exist_ok=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(v4_folder() / name, folder)
        config = AutoConfig.for_model(
            "llama",
            vocab_size=129280,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=1,
            max_position_embeddings=CONTEXT_LENGTH,
            bos_token_id=0,
            eos_token_id=1,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    return folder
