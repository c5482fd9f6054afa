"""The building blocks of an xgrammar structural tag."""

from gateway.json_types import JsonObject

# A model that the grammar keeps from what it wants to write fills the reply with white space, if it may.
ARGUMENT_SPACES, REPLY_SPACES = 8, 32


def json_value(schema: JsonObject, style: str, max_spaces: int) -> JsonObject:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": max_spaces}


def literal(text: str) -> JsonObject:
    return {"type": "const_string", "value": text}


def text_without(*excluded: str) -> JsonObject:
    return {"type": "any_text", "excludes": excluded}


def optional(content: JsonObject) -> JsonObject:
    return {"type": "optional", "content": content}


def sequence(*elements: JsonObject) -> JsonObject:
    return {"type": "sequence", "elements": list(elements)}


def tag(begin: str, content: JsonObject, end: str) -> JsonObject:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def one_or_more(tags: list[JsonObject], *, separator: str = "", at_most_one: bool) -> JsonObject:
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
        "stop_after_first": at_most_one,
    }
