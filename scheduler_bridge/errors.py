"""The failures that end a command: before it serves, and when its engine dies."""

LABEL_IN_USE = "rid: a request with this rid is still running"


class StartupError(Exception):
    """Something the operator must change. The message is one line and says what to do."""


class EngineDied(Exception):
    """The engine, or one of its ranks, has exited or hung."""
