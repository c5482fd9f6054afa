"""JSON to typed values, with errors that name the field."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from gateway.errors import InvalidRequest

T = TypeVar("T")
Json = bytes | bytearray | memoryview | msgspec.Raw


def decode(decoder: Callable[[Json], T], data: Json, where: str = "") -> T:
    """Run a msgspec decoder's `decode` on a body, or on the part of one that `where` names."""
    try:
        return decoder(data)
    except msgspec.ValidationError as error:
        problem, at, path = str(error).rpartition(" - at `")
        if not at:
            problem, path = path, ""
        field = (where + path.rpartition("$")[2].rstrip("`")).lstrip(".") or "request body"
        raise InvalidRequest(f"{field[:100]}: {problem[:200]}") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{where or 'request body'}: {error}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{where or 'request body'}: not valid UTF-8") from None
    except RecursionError:
        raise InvalidRequest(f"{where or 'request body'}: JSON is nested too deeply") from None
