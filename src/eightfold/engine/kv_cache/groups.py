"""How each kind of cache group finds, takes and gives up a sequence's pages.

`digests` always starts at the sequence's first page. A prefix is counted in pages.
"""

from array import array

from eightfold.engine.kv_cache.pool import PagePool
from eightfold.engine.sequence import PageTable
from eightfold.layers.cache_kind import CacheKind


class PagedGroup:
    """Keys and values, or latents. With a window or chunks, pages that no query can see are given up.

    The table then lists the null page in their place. It is the one after the pool's last, and holds zeros.
    """

    def __init__(self, kind: CacheKind, pages: int, page_size: int, token_budget: int) -> None:
        self.kind = kind
        self.pool = PagePool(pages)
        self._null_page = pages
        self._page_size = page_size
        self._token_budget = token_budget

    def longest_prefix(self, digests: list[bytes], limit: int) -> int:
        """The longest prefix, up to `limit`, for which every page that the next token sees is cached."""
        while True:
            first = self._first_visible_page(limit * self._page_size)
            cached_up_to = first + len(self.pool.find(digests[first:limit]))
            if cached_up_to == limit or first == 0:
                return cached_up_to
            limit = cached_up_to

    def cached_pages(self, prefix: list[bytes]) -> list[int]:
        return self.pool.find(prefix[self._first_visible_page(len(prefix) * self._page_size) :])

    def pages_to_start(self, prefix: int, tokens: int) -> int:
        """The most pages that a sequence holds on its way from a cached prefix to `tokens`."""
        skipped = self._first_visible_page(prefix * self._page_size)
        peak = self.kind.peak_pages(tokens, self._token_budget, self._page_size)
        return min(peak, -(-tokens // self._page_size) - skipped)

    def new_table(self, prefix: int, cached: list[int]) -> PageTable:
        skipped = prefix - len(cached)
        return PageTable(array("i", [self._null_page] * skipped + cached), first=skipped, offered=prefix)

    def extend(self, table: PageTable, pages: int) -> None:
        while len(table.pages) < pages:
            table.pages.append(self.pool.allocate())

    def offer(self, table: PageTable, digests: list[bytes], full_pages: int) -> None:
        """Lets the prefix cache find the first `full_pages` pages."""
        for index in range(table.offered, full_pages):
            self.pool.cache_page(table.pages[index], digests[index])
            table.offered = index + 1

    def trim(self, table: PageTable, position: int) -> None:
        """Gives up the pages that no query from `position` on can see."""
        for index in range(table.first, self._first_visible_page(position)):
            self.pool.release(table.pages[index])
            table.pages[index] = self._null_page
            table.first = index + 1

    def release(self, table: PageTable) -> None:
        # Later pages are released first, and so evicted first: they are useless without the earlier ones.
        for page in reversed(table.pages[table.first :]):
            self.pool.release(page)

    def _first_visible_page(self, position: int) -> int:
        return self.kind.first_visible(position) // self._page_size
