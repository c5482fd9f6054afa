"""Fuzzing the parsers. Only `running.py` needs atheris, so the tests can replay seeds and findings."""
