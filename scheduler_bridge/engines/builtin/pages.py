"""Which pages of the cache are in use, and which prefix each one holds.

A full page is named by a digest of the cache salt and every id up to its end. It keeps that name
after its last holder lets go, until its memory is needed, so a later request can find it.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile


class PagePool:
    """Hands out the cache's pages. A released page keeps its prefix until the page is needed again."""

    def __init__(self, pages: int) -> None:
        self._total = pages
        self._untouched = iter(range(pages))
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and not held; oldest first
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def available(self, beside: Sequence[int] = ()) -> int:
        """How many pages could be allocated while `beside` are held too."""
        return self._total - self.held - sum(page in self._idle for page in beside)

    def find(self, names: Sequence[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        return [self._page_of[name] for name in takewhile(self._page_of.__contains__, names)]

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        page = self._blank.pop() if self._blank else next(self._untouched, None)
        if page is None:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._name_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        """Name a held page. It replaces any page of that name, which could be evicted before later pages."""
        if (twin := self._page_of.get(name)) is not None:
            self._forget(twin)
        self._page_of[name], self._name_of[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and the rest stays usable.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._name_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def flush(self) -> None:
        for page in list(self._name_of):
            self._forget(page)

    def _forget(self, page: int) -> None:
        del self._page_of[self._name_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
