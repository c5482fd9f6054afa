"""A prompt to ids."""
