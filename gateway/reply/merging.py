"""Joins neighbouring events of one kind."""

from itertools import groupby

from gateway.reply.events import CallArguments, Event, Text, Thought

_TEXTUAL = (Thought, Text, CallArguments)


def merged(events: list[Event]) -> list[Event]:
    if len(events) < 2:
        return events
    result: list[Event] = []
    for kind, group in groupby(events, type):
        if issubclass(kind, _TEXTUAL):
            result.append(kind("".join([event.text for event in group if isinstance(event, _TEXTUAL)])))
        else:
            result += group
    return result
