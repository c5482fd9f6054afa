"""A conversation to a prompt."""
