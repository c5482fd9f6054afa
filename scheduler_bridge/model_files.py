"""A model's folder: fetching it, and the facts that both ends of the bridge read from it."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download

from scheduler_bridge.errors import StartupError
from scheduler_bridge.protocol import Shape

DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "encoding/encoding_dsv4.py",
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
# Not `intermediate_size`, which some quantizations pad.
SHAPE_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "moe_intermediate_size",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
)


def fetch(model: str, revision: str | None = None, *, weights: bool = False) -> "ModelFiles":
    """Open a folder, or download a hub model's files with a progress bar."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        patterns = DESCRIPTION_FILES + (WEIGHT_FILES if weights else [])
        try:
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the hub's client lets through those of its HTTP and JSON libraries
            raise StartupError(
                f"--model {model} is not a folder, and the hub did not give it ({type(error).__name__}); "
                "check the name, and set HF_TOKEN for a private model"
            ) from error
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).is_file():
            raise StartupError(f"--model {model} has no {name}; name a model in the Hugging Face format")
    return ModelFiles(folder)


class ModelFiles:
    """Reads a model's config and tokenizer files, without loading its weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self.read_json("config.json")
        self.generation_config = self.read_json("generation_config.json")
        self.tokenizer_config = self.read_json("tokenizer_config.json")

        tokenizer = self.read_json("tokenizer.json")
        self.added_tokens: dict[str, int] = {
            token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()
        }
        vocabulary = [tokenizer.get("model", {}).get("vocab"), self.added_tokens]
        self.vocabulary_hash = hashlib.sha256(msgspec.json.encode(vocabulary, order="sorted")).hexdigest()[
            :16
        ]

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the folder's JSON objects; empty if the file is absent."""
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error

    @property
    def vocab_size(self) -> int:
        return self._size("vocab_size")

    @property
    def context_length(self) -> int:
        return self._size("max_position_embeddings", "n_positions")

    @property
    def shape(self) -> Shape:
        """What tells models of one vocabulary apart, and stays the same when one is quantized."""
        config = self._text_config
        shape = {key: config[key] for key in SHAPE_KEYS if isinstance(config.get(key), int | str)}
        # A model that also reads images names another class than a copy of its text part does.
        if "text_config" not in config and (classes := config.get("architectures")):
            shape["architectures"] = str(classes[0] if isinstance(classes, list) else classes)
        return shape

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every id that one of the model's files says ends a reply."""
        named = self.tokenizer_config.get("eos_token")
        found = [
            self._text_config.get("eos_token_id"),
            self.generation_config.get("eos_token_id"),
            self.added_tokens.get(named["content"] if isinstance(named, dict) else named or ""),
        ]
        ids = (each for entry in found for each in (entry if isinstance(entry, list) else [entry]))
        return frozenset(each for each in ids if each is not None)

    @property
    def _text_config(self) -> dict[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    def _size(self, *keys: str) -> int:
        for key in keys:
            if isinstance(value := self._text_config.get(key), int):
                return value
        raise StartupError(f"{self.folder / 'config.json'} has no {keys[0]}; is it a language model?")
