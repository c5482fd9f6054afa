"""`max_concurrent_requests`: a counting semaphore for each key, shared by all workers.

Each reply that a key has at a scheduler holds one permit. A permit is a lock on one byte of an empty file. So
taking one never waits, no two workers get the same, and the kernel frees those of a worker that dies.
"""

import errno
import fcntl
import os
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from gateway.admission.keys import Key
from gateway.errors import TooManyRequests, Unavailable

FILE_NAME = "permits.lock"
PERMIT_BITS = 20  # each key has a range of this size in the file, which a digest of its name chooses


class Permits:
    """The permits that this worker holds. Only keys that have a limit come here."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._descriptor: int | None = None
        self._held: set[int] = set()  # a process's locks do not keep out the process itself

    def take(self, key: Key, count: int) -> list[int]:
        """As many of `count` permits as are free."""
        first = int.from_bytes(blake2b(key.name.encode(), digest_size=5).digest()) << PERMIT_BITS
        taken: list[int] = []
        try:
            descriptor = self._open()
            for permit in range(first, first + min(key.max_concurrent_requests or 0, 2**PERMIT_BITS)):
                if len(taken) == count:
                    break
                if permit not in self._held and _lock(descriptor, permit):
                    self._held.add(permit)
                    taken.append(permit)
        except OSError as error:
            if not taken:
                raise Unavailable(f"this key's requests cannot be counted ({error.strerror})") from error
        return taken

    def give_back(self, permit: int) -> None:
        assert self._descriptor is not None
        self._held.remove(permit)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, permit)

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
        for permit in self._held:
            _lock(self._descriptor, permit)
        return self._descriptor


class Allowance:
    """One request's permits. It takes one when it arrives, and then one for each reply that has not ended."""

    def __init__(self, permits: Permits, key: Key) -> None:
        self._permits, self._key = permits, key
        self._held = permits.take(key, 1)
        if not self._held:
            limit = key.max_concurrent_requests
            raise TooManyRequests(f"this key may have {limit} requests at once (max_concurrent_requests)")

    def resize(self, wanted: int) -> int:
        """Hold `wanted` permits, or as many as can be had, and return how many that is."""
        while len(self._held) > wanted:
            self._permits.give_back(self._held.pop())
        if len(self._held) < wanted:
            with suppress(Unavailable):
                self._held += self._permits.take(self._key, wanted - len(self._held))
        return len(self._held)


def _lock(descriptor: int, permit: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, permit)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True
