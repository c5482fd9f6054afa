"""Capture memory, prefill time and time to first token of the builtin engine's V4 graphs."""
