"""`--engine-url` as people paste it."""

from urllib.parse import urlsplit

from scheduler_bridge.errors import StartupError


def base_url(typed: str) -> str:
    """The server's root. The scheme may be left out, and an OpenAI client's `/v1` may be left in."""
    try:
        url = urlsplit(typed if "://" in typed else f"http://{typed}")
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.query
    except ValueError:
        is_valid = False
    # Neither message repeats the URL, which may hold a secret.
    if not is_valid or " " in typed:
        raise StartupError("--engine-url is not a server's URL; give one like http://127.0.0.1:30000")
    if "@" in url.netloc:
        raise StartupError("--engine-url has a user or password in it; give the key with --engine-api-key")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"
