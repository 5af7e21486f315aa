"""How each kind of cache group finds, takes and gives up a sequence's pages.

A list of digests starts at the sequence's first page. A prefix is such a list, or its length in pages.
"""

from array import array

from eightfold.engine.kv_cache.pool import PagePool
from eightfold.engine.sequence import NULL_STATE, PageTable, StateTable
from eightfold.layers.cache_kind import CacheKind

# In pages of tokens:
_SNAPSHOT_INTERVAL = 16
_LEAST_PROMPT_GAIN = 4
_DEMOTION_LAG = 2  # a next turn resumes at a page border, and may word the last tokens differently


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
        """Has trimmed pages evicted early, but for those that the token after one of these prefixes sees.

        The pool holds only a window for each sequence, so one long prompt would evict many chats' windows.
        """
        needed = [range(self._first_visible_page(point * self._page_size), point) for point in resume_points]
        for index in range(max(trimmed.start - _DEMOTION_LAG, 0), trimmed.stop - _DEMOTION_LAG):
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

    - shortly before the prompt's end, since a chat's next turn may word the prompt's last tokens differently;
    - where the other groups had a longer prefix than this one, as that prefix is shared;
    - at intervals in the output, where only the latest one stays.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pool = PagePool(pages)
        self._page_size = page_size

    def longest_prefix(self, digests: list[bytes], limit: int) -> int:
        return next((prefix for prefix in range(limit, 0, -1) if digests[prefix - 1] in self.pool), 0)

    def has_room(self, prefix: list[bytes]) -> bool:
        return self.pool.free > sum(self.pool.ref_counts[page] == 0 for page in self.pool.find(prefix[-1:]))

    def new_table(self, prefix: list[bytes], shared_prefix: int, prompt_length: int) -> StateTable:
        """`shared_prefix` is the longest prefix that the other groups have."""
        table = StateTable()
        if prefix:
            (table.source,) = self.pool.find(prefix[-1:])
            self.pool.share(table.source)
        table.target = self.pool.allocate()

        # A snapshot ends a chunk, and so costs the sequence one more step. It must save enough for that.
        latest = len(prefix)
        prompt_border = prompt_length // self._page_size - 1
        for border, least_gain in ((shared_prefix, _SNAPSHOT_INTERVAL), (prompt_border, _LEAST_PROMPT_GAIN)):
            if border - latest >= least_gain:
                table.borders.append(border * self._page_size)
                latest = border
        return table

    def wants_snapshot(self, table: StateTable, position: int, prompt_length: int) -> bool:
        at_interval = position % (_SNAPSHOT_INTERVAL * self._page_size) == 0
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
