"""An ASGI gateway between coding agents and a self-hosted DeepSeek V4."""
