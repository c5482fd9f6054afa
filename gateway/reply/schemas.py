"""What a tool's JSON Schema says of its parameters. A client wrote it, so any part may have any shape."""

from collections.abc import Iterator
from typing import Any

MAX_SUBSCHEMAS = 64  # read for one question; references can form a loop

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def declared_parameters(schema: dict[str, Any]) -> dict[str, Any]:
    """Each parameter's own schema, by its name."""
    found: dict[str, Any] = {}
    for each in _subschemas(schema, schema):
        if isinstance(properties := each.get("properties"), dict):
            found = properties | found
    return found


def allowed_types(parameter: object, root: dict[str, Any]) -> frozenset[str]:
    """Empty if the schema does not say. An integer counts as a number."""
    types: set[str] = set()
    for each in _subschemas(parameter, root):
        types.update(name for name in _as_list(each.get("type")) if isinstance(name, str))
        types.update(map(json_type, _as_list(each.get("enum"))))
        if "const" in each:
            types.add(json_type(each["const"]))
    return frozenset("number" if name == "integer" else name for name in types)


def _subschemas(schema: object, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, those that it combines, and those that it refers to within `root`."""
    pending = [schema]
    for _ in range(MAX_SUBSCHEMAS):
        if not pending:
            return
        if isinstance(each := pending.pop(), dict):
            yield each
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _as_list(each.get(keyword))[:MAX_SUBSCHEMAS]
            if isinstance(reference := each.get("$ref"), str) and reference.startswith("#/"):
                target: object = root
                for key in reference[2:].split("/"):
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
