"""The parts of a constraint that can be tried alone, and what a message calls each of them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from scheduler_bridge.protocol import Constraint

MAX_SUBJECT_CHARS = 150
_COUNTED = re.compile(r"\{\d")


class Part(NamedTuple):
    constraint: Constraint
    subject: str


def subject_of(constraint: Constraint) -> str:
    if constraint.field:
        return constraint.field[:MAX_SUBJECT_CHARS]
    is_reply_only = constraint.kind == "json_schema"
    return "the schema of the reply format" + ("" if is_reply_only else " or of a strict tool")


def schemas(constraint: Constraint) -> Iterator[Part]:
    """The schemas of a structural tag. Those with patterns come first."""
    if constraint.kind == "structural_tag":
        found = [
            Part(Constraint("structural_tag", _dump({"type": "structural_tag", "format": node})), subject)
            for node, subject in _objects(constraint)
            if node.get("type") == "json_schema"
        ]
        yield from sorted(found, key=lambda part: '"pattern"' not in part.constraint.spec)


def counted_patterns(constraint: Constraint) -> Iterator[Part]:
    """Each distinct regex with a count, such as `{100}`. Those with the most counts come first."""
    if '"pattern"' not in constraint.spec:
        return
    subjects = {
        pattern: subject
        for node, subject in _objects(constraint)
        if isinstance(pattern := node.get("pattern"), str) and _COUNTED.search(pattern)
    }
    for pattern in sorted(subjects, key=lambda pattern: -pattern.count("{")):
        tag = {"type": "structural_tag", "format": {"type": "regex", "pattern": pattern}}
        yield Part(Constraint("structural_tag", _dump(tag)), subjects[pattern])


def _objects(constraint: Constraint) -> Iterator[tuple[dict[str, Any], str]]:
    """Every JSON object in it. In each format of calls, the text that begins a call holds the tool's name."""
    try:
        stack = [(msgspec.json.decode(constraint.spec), subject_of(constraint))]
    except (msgspec.DecodeError, RecursionError):
        return
    while stack:
        node, subject = stack.pop()
        if isinstance(node, dict):
            if node.get("type") == "tag" and isinstance(begin := node.get("begin"), str):
                opening = " ".join(begin[:MAX_SUBJECT_CHARS].split())
                subject = f"{constraint.field[:MAX_SUBJECT_CHARS] or 'tools'}: the schema after `{opening}`"
            yield node, subject
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            stack += [(child, subject) for child in reversed(children) if isinstance(child, dict | list)]


def _dump(value: object) -> str:
    return msgspec.json.encode(value).decode()
