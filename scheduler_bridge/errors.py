"""The failure that ends a command before it serves."""


class StartupError(Exception):
    """Something the operator must change. The message is one line and says what to do."""
