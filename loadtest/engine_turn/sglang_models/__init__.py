"""Models for SGLang to load in place of its own, through SGLANG_EXTERNAL_MODEL_PACKAGE."""
