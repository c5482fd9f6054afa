"""Real tokenizers, and small ones with each feature that makes cutting unsafe."""

import json
import random
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from loadtest.exactness import awkward_text
from loadtest.v4_folder import v4_folder
from scheduler_bridge.model_files import ModelFiles, fetch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDED = ["<s>", "<turn>", "</think>"]


@cache
def real_files(name):
    return ModelFiles(v4_folder()) if name == "v4" else fetch(SMOL)


def small_tokenizer(*, pre_tokenizer=None, normalizer=None, added=ADDED, every_byte=True, **flags):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if every_byte else []
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    text = awkward_text(random.Random(0), [], 4000) if every_byte else "only these bytes"
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens([AddedToken(token, **flags) if isinstance(token, str) else token for token in added])
    return tokenizer


def with_special_tokens(tokenizer):
    special = [(token, tokenizer.token_to_id(token)) for token in ADDED]
    tokenizer.post_processor = processors.TemplateProcessing("<s> <turn> $A </think>", special_tokens=special)
    return tokenizer


UNSAFE = {
    "lstrip": {"lstrip": True},
    "rstrip": {"rstrip": True},
    "single_word": {"single_word": True},
    "passes_overlap": {"added": [*ADDED, AddedToken("s>.", normalized=False)]},
    "passes_nest": {"added": [*ADDED, AddedToken("urn", normalized=False)]},
    "nfc": {"normalizer": normalizers.NFC()},
    "prepend": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁")]), "normalized": False},
    "prefix_space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "metaspace": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first")},
}

# Safe to cut, but not everywhere that GPT-2's pre-tokenizer and plain added tokens would allow.
TRICKY = {
    "unknown_split": {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(tokenizers.Regex(r"\S+\s*"), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    },
    "added_with_space": {"added": ["<end of turn>", "<s>"]},
    "added_overlap": {"added": ["<s>", "<s><s>", "s><", "[a]", "a]<", AddedToken("(<", normalized=False)]},
}


def description_of(tokenizer):
    return json.loads(tokenizer.to_str())


def files_of(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return ModelFiles(folder)
