import json


def data_events(lines):
    """The JSON of each `data:` line, up to `[DONE]`."""
    for line in lines:
        if line == "data: [DONE]":
            return
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))
