"""The types of items, blocks and tools that a request holds and the gateway does not know."""

MAX_NAMES, MAX_NAME_CHARS = 8, 64


class UnknownTypes(list[str]):
    """For the request's log line. The names are a client's text, so they are few, short, and never labels."""

    def note(self, kind: str) -> None:
        if len(self) < MAX_NAMES and (name := kind[:MAX_NAME_CHARS]) not in self:
            self.append(name)
