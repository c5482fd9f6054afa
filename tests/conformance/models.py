"""The two models that the suite serves."""

from pathlib import Path

from loadtest.v4_folder import CACHE, v4_folder
from scheduler_bridge.model_files import fetch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_model() -> Path:
    return fetch(SMALL_MODEL, weights=True).folder


def babbler() -> Path:
    """A two-layer Llama with random weights and V4's vocabulary.

    It has DeepSeek's markers, which the small model lacks. It never closes its reasoning or writes
    JSON by itself, so whatever order its replies have is the engine's work.
    """
    folder = CACHE / "models" / "babbler"
    if not (folder / "model.safetensors").exists():
        _write_babbler(folder)
    return folder


def _write_babbler(folder: Path) -> None:
    import shutil

    import torch
    from tokenizers import Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(v4_folder() / name, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = LlamaConfig(
        vocab_size=129280,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=1,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)

    # One constant feature acts as a bias against markers, and against blanks, which JSON allows without end.
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    unlikely = [token for token, text in enumerate(texts) if not text.strip()]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.2
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[*unlikely, *tokenizer.get_added_tokens_decoder()], 0] = -2
    model.save_pretrained(folder)
