"""How each kind of cache group finds, takes and gives up a sequence's pages.

A list of digests starts at the sequence's first page. A prefix is such a list, or its length in pages.
A position or a border counts tokens.
"""

from array import array

from eightfold.engine.kv_cache.pool import PagePool
from eightfold.engine.sequence import NULL_STATE, PageTable, StateTable
from eightfold.layers.cache_kind import CacheKind

# A chat's next turn may not repeat the end of this turn's prompt. So it must be able to resume earlier:
NEAR_END_PAGES = 1  # if the template words the last few tokens differently
FALLBACK_PAGES = 32  # if the client drops a note that it had appended
_DEMOTION_LAG_PAGES = 2  # the same allowance for the end of the output, which is not known in advance

_OUTPUT_INTERVAL_PAGES = 16  # between snapshots in the output
# A snapshot in the prompt costs a step, so it must lie this far beyond the snapshot before it.
_MIN_GAIN_PAGES = 16
_MIN_NEAR_END_GAIN_PAGES = 4  # less, since most next turns resume there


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
            table.sent = min(table.sent, index)

    def demote(self, digests: list[bytes], trimmed: range, resume_points: list[int]) -> None:
        """Moves pages that left the window to the front of the pool's eviction order.

        Otherwise one long prompt would evict the windows of many other chats. `resume_points` are prefixes
        that a later request is likely to have, and the window that ends at each of them is not moved.
        """
        needed = [range(self._first_visible_page(point * self._page_size), point) for point in resume_points]
        for index in range(max(trimmed.start - _DEMOTION_LAG_PAGES, 0), trimmed.stop - _DEMOTION_LAG_PAGES):
            if not any(index in pages for pages in needed):
                self.pool.demote(digests[index])

    def release(self, table: PageTable) -> None:
        # Later pages are released first, and so evicted first: they are useless without the earlier ones.
        for page in reversed(table.pages[table.first :]):
            self.pool.release(page)

    def _first_visible_page(self, position: int) -> int:
        return self.kind.first_visible(position) // self._page_size


class StateGroup:
    """Recurrent states. A sequence has one page, which each of its steps overwrites.

    So a prefix can be reused only where a snapshot was kept. That needs no copy: the page stays in the prefix
    cache, and the next step reads it but writes to a new page. A snapshot is kept, if a page is free,

    - near the prompt's end, and at a fallback further back in a long prompt, for a chat's next turn;
    - where the other groups had a longer prefix than this one, as that prefix is shared;
    - at intervals in the output, where only the latest one stays.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pool = PagePool(pages)
        self._page_size = page_size

    def longest_prefix(self, digests: list[bytes], limit: int) -> int:
        return next((prefix for prefix in range(limit, 0, -1) if digests[prefix - 1] in self.pool), 0)

    def has_room(self, prefix: list[bytes]) -> bool:
        """Whether a page to write is free, besides the prefix's snapshot, which may itself count as free."""
        free_snapshots = sum(self.pool.ref_counts[page] == 0 for page in self.pool.find(prefix[-1:]))
        return self.pool.free > free_snapshots

    def new_table(self, prefix: list[bytes]) -> StateTable:
        table = StateTable()
        if prefix:
            (table.source,) = self.pool.find(prefix[-1:])
            self.pool.share(table.source)
        table.target = self.pool.allocate()
        return table

    def snapshot_borders(self, cached_pages: int, shared_pages: int, prompt_pages: int) -> list[int]:
        """The positions at which the prefill stops for a snapshot, in order.

        The sequence starts after `cached_pages`. The other groups have its first `shared_pages`.
        """
        candidates = [
            (shared_pages, _MIN_GAIN_PAGES),
            (prompt_pages - FALLBACK_PAGES, _MIN_GAIN_PAGES),
            (prompt_pages - NEAR_END_PAGES, _MIN_NEAR_END_GAIN_PAGES),
        ]
        borders = []
        previous_pages = cached_pages
        for pages, min_gain_pages in sorted(candidates):
            if pages - previous_pages >= min_gain_pages:
                borders.append(pages * self._page_size)
                previous_pages = pages
        return borders

    def wants_snapshot(self, table: StateTable, position: int, prompt_length: int) -> bool:
        at_interval = position % (_OUTPUT_INTERVAL_PAGES * self._page_size) == 0
        return position in table.borders or (at_interval and position > prompt_length)

    def keep_snapshot(self, table: StateTable, digest: bytes, position: int) -> None:
        """Call it between steps. The sequence's next step then writes to another page."""
        if table.source != table.target or digest in self.pool:
            return
        if position not in table.borders:
            self.pool.forget(table.output_snapshot)
            table.output_snapshot = digest
        if self.pool.free:
            self.pool.cache_page(table.source, digest)
            table.target = self.pool.allocate()

    def trim(self, table: StateTable) -> None:
        """Gives up the snapshot that the last step read, if it read one."""
        if table.source not in (NULL_STATE, table.target):
            self.pool.release(table.source)
        table.source = table.target

    def release(self, table: StateTable) -> None:
        self.trim(table)
        self.pool.release(table.target)
