"""A gateway with named keys, and the routes that show what they do."""

import json
from contextlib import contextmanager

from tests.operations.support import bearer, http, serve

MARKUP = '<img src=x onerror="document.title=1"> & </script>'
KEYS = {
    "boss": {"admin": True},
    "capped": {"tokens_per_day": 60},
    "paused": {"tokens_per_day": 0},
    "rich": {"tokens_per_day": "5M"},
    MARKUP: {"key": "markup"},
    **{
        name: {}
        for name in (
            "ann",
            "bob",
            "cat",
            "dan",
            "eve",
            "fay",
            "gil",
            "hal",
            "ivy",
            "joe",
            "kim",
            "gone",
            "rotated",
            "__proto__",
        )
    },
}


def write_keys(path, keys):
    """Unless it says otherwise, a key's secret is its name."""
    path.write_text(
        "".join(
            f"[keys.{json.dumps(name)}]\n"
            + "".join(f"{field} = {json.dumps(value)}\n" for field, value in ({"key": name} | fields).items())
            for name, fields in keys.items()
        )
    )


@contextmanager
def team_gateway(folder, *flags, **options):
    write_keys(folder / "keys.toml", KEYS)
    files = ["--api-keys-file", folder / "keys.toml", "--state-dir", folder / "state"]
    with serve(*files, "--served-model-name", "small", "--sim-token-ms", 20, *flags, **options) as server:
        server.folder = folder
        yield server


def get(server, path, key="boss"):
    return http.get(server.url + path, headers=bearer(key)).raise_for_status().json()


def live(server, key="boss"):
    return get(server, "/requests", key)["requests"]


def used(server, key):
    """Requests, and prompt, cached and completion tokens."""
    rows = [row for row in get(server, "/usage")["usage"] if row["key"] == key]
    fields = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    return [sum(row[field] for row in rows) for field in fields]
