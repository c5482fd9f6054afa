"""Stop strings, in any chunking, match as in a search character by character.

An input is the stop strings and then the text, with a `|` between them.
"""

from gateway.reply.stops import StopMatcher
from loadtest.fuzz.target import Target, chance_of, in_chunks


def check(data: bytes) -> None:
    *stops, text = data.decode(errors="replace").split("|", 32)
    if not (stops := [stop[:1024] for stop in stops if stop]):
        return
    rng = chance_of(data)
    keep = rng.random() < 0.5
    matcher, shown = StopMatcher(stops, keep=keep), ""
    for chunk in in_chunks(text, rng):
        shown += matcher.feed(chunk)
        if matcher.matched:
            break
    assert (shown + matcher.finish(), matcher.matched) == _search(stops, text, keep)


def _search(stops: list[str], text: str, keep: bool) -> tuple[str, str | None]:
    any_stop = tuple(stops)
    for end in range(len(text) + 1):
        if text.endswith(any_stop, 0, end):
            stop = max((stop for stop in stops if text.endswith(stop, 0, end)), key=len)
            return text[: end if keep else end - len(stop)], stop
    return text, None


def seeds() -> list[bytes]:
    return [b"</done>|ok</do</done> more", b"abcd|bc|aab|aaabcd", "😀é|\n\n|a\n😀😀é".encode()]


TARGET = Target(check, seeds, ("|", "a", "ab", "aab"))
