"""The files through which several workers sum their metrics."""

import os
import sys
from pathlib import Path

from prometheus_client import values


class _ProcessName:
    """The process id, as prometheus_client puts it in file names.

    The library reopens its files when this value changes. Instances are never equal, so a new one forces it.
    """

    def __str__(self) -> str:
        return str(os.getpid())


class MetricFiles:
    """One worker's files. Build it before any metric, and then call `keep` now and then."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = _ProcessName()
        self._descriptors: dict[Path, int] = {}  # a removed file can still be read through these
        folder.mkdir(exist_ok=True)
        values.ValueClass = values.MultiProcessValue(lambda: self._name)  # type: ignore[no-untyped-call]

    def keep(self) -> None:
        """Put back, with its counts, any file that has been removed."""
        self._folder.mkdir(exist_ok=True)
        for path, descriptor in list(self._descriptors.items()):
            if not path.exists():
                draft = path.with_suffix(".new")
                draft.write_bytes(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
                draft.rename(path)
                self._name = _ProcessName()
                os.close(self._descriptors.pop(path))
        for path in self._folder.glob(f"*_{self._name}.db"):
            if path not in self._descriptors:
                self._descriptors[path] = descriptor = os.open(path, os.O_RDWR)
                if sys.platform == "linux":
                    # The file is mapped and has holes. Writing to one on a full disk kills the process.
                    os.posix_fallocate(descriptor, 0, os.fstat(descriptor).st_size)
