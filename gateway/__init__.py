"""An ASGI gateway between coding agents and a self-hosted DeepSeek V4. Only `create_app` is public."""

import logging

from starlette.types import ASGIApp

__all__ = ["create_app"]


def create_app(**settings: object) -> ASGIApp:
    """The gateway alone, for any ASGI server that runs the lifespan protocol on asyncio.

    Keywords are the flags of `forebay serve`, with underscores; `config` names a TOML file. What they
    leave out comes from FOREBAY_* variables. `model` and `scheduler` are required.
    """
    # Imported late, so that a command which needs no gateway starts without loading one.
    from gateway.app import App
    from gateway.settings.fields import GatewaySettings
    from gateway.settings.loading import load_settings
    from scheduler_bridge.output import LogHandler

    # Python's own, for a program that has not set up logging, would wait for standard error on the loop.
    logging.lastResort = LogHandler()
    logging.lastResort.setLevel(logging.WARNING)
    return App(load_settings(GatewaySettings, settings))
