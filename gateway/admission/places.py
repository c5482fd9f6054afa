"""`max_concurrent_requests`, across all workers. Each reply that a key has at a scheduler takes one place.

A place is a lock on one byte of an empty file. So taking one never waits, no two workers get the same, and
the kernel frees those of a worker that dies.
"""

import errno
import fcntl
import os
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from gateway.admission.keys import Key
from gateway.errors import TooManyRequests, Unavailable

FILE_NAME = "places.lock"
PLACE_BITS = 20  # each key has a range of this size in the file, which a digest of its name chooses


class Places:
    """The places that this worker holds. Only keys that have a limit come here."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._descriptor: int | None = None
        self._held: set[int] = set()  # a process's locks do not keep out the process itself

    def take(self, key: Key, count: int) -> list[int]:
        """As many of `count` places as are free."""
        first = int.from_bytes(blake2b(key.name.encode(), digest_size=5).digest()) << PLACE_BITS
        taken: list[int] = []
        try:
            descriptor = self._open()
            for place in range(first, first + min(key.max_concurrent_requests or 0, 2**PLACE_BITS)):
                if len(taken) == count:
                    break
                if place not in self._held and _lock(descriptor, place):
                    self._held.add(place)
                    taken.append(place)
        except OSError as error:
            if not taken:
                raise Unavailable(f"this key's requests cannot be counted ({error.strerror})") from error
        return taken

    def give_back(self, place: int) -> None:
        assert self._descriptor is not None
        self._held.remove(place)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, place)

    def close(self) -> None:
        if self._descriptor is not None and not self._held:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        """If the file has been removed, a new one is made, and the locks move there."""
        old = self._descriptor
        if old is not None and os.fstat(old).st_nlink:
            return old
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        if old is not None:
            os.close(old)
        for place in self._held:
            _lock(self._descriptor, place)
        return self._descriptor


class Allowance:
    """One request's places. It takes one when it arrives, and then one for each reply that has not ended."""

    def __init__(self, places: Places, key: Key) -> None:
        self._places, self._key = places, key
        self._held = places.take(key, 1)
        if not self._held:
            limit = key.max_concurrent_requests
            raise TooManyRequests(f"this key may have {limit} requests at once (max_concurrent_requests)")

    def resize(self, wanted: int) -> int:
        """Hold `wanted` places, or as many as can be had, and return how many that is."""
        while len(self._held) > wanted:
            self._places.give_back(self._held.pop())
        if len(self._held) < wanted:
            with suppress(Unavailable):
                self._held += self._places.take(self._key, wanted - len(self._held))
        return len(self._held)


def _lock(descriptor: int, place: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True
