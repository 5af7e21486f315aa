"""Who holds which page of the KV cache, and which pages can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page that nobody holds keeps its content, and can be found by it, until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # the next to be reused comes first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            if (page := self._by_digest.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self.holders[page] += 1

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full page for reuse. If an equal page is on offer already, that one stays."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._digests)
