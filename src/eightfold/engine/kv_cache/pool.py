"""Allocates the pages of one cache group (vLLM's blocks), and finds them again for prefix caching."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A free page keeps its content, and can be found by its digest, until the page is allocated again."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.ref_counts = [0] * count
        self.has_draft_rows = [False] * count  # whether a draft model has written all of its own rows there
        # Free pages are reused in this order: the spare ones, which are empty or demoted, and then the rest.
        self._spare = OrderedDict.fromkeys(range(count))
        self._kept: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._spare) + len(self._kept)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def allocate(self) -> int:
        page, _ = (self._spare or self._kept).popitem(last=False)
        if page in self._digests:
            del self._by_digest[self._digests.pop(page)]
        self.ref_counts[page] = 1
        self.has_draft_rows[page] = False
        return page

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            page = self._by_digest.get(digest)
            if page is None:
                break
            pages.append(page)
        return pages

    def share(self, page: int) -> None:
        self._spare.pop(page, None)
        self._kept.pop(page, None)
        self.ref_counts[page] += 1

    def cache_page(self, page: int, digest: bytes) -> None:
        """Offers a full page for reuse. If a page with this digest is cached already, it stays."""
        if digest not in self._by_digest:
            self._by_digest[digest] = page
            self._digests[page] = digest

    def forget(self, digest: bytes) -> None:
        """If a free page has this digest, it leaves the prefix cache and is the next to be reused."""
        page = self._by_digest.get(digest)
        if page is not None and self.ref_counts[page] == 0:
            del self._by_digest[self._digests.pop(page)]
            self._kept.pop(page, None)
            self._reuse_next(page)

    def demote(self, digest: bytes) -> None:
        """If a free page has this digest, it stays cached, but is evicted before any page not demoted."""
        page = self._by_digest.get(digest)
        if page is not None and page in self._kept:
            del self._kept[page]
            self._spare[page] = None

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page] > 0:
            return
        if page in self._digests:
            self._kept[page] = None
        else:
            self._reuse_next(page)

    def _reuse_next(self, page: int) -> None:
        self._spare[page] = None
        self._spare.move_to_end(page, last=False)
