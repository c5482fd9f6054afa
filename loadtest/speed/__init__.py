"""The speed benchmark: `python -m loadtest.speed`."""
