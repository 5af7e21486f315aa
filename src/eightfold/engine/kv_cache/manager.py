"""The pages of every running sequence, in all of a model's cache groups."""

import hashlib
from array import array
from collections.abc import Collection, Mapping

from eightfold.engine.kv_cache.groups import FALLBACK_PAGES, NEAR_END_PAGES, PagedGroup, StateGroup
from eightfold.engine.kv_cache.pool import PagePool
from eightfold.engine.sequence import Sequence
from eightfold.layers.cache_kind import STATE, CacheKind


class CacheManager:
    """Each pool must hold the longest sequence, so that the oldest one can always finish.

    Beside any recurrent states, there must be a group that holds tokens.
    """

    def __init__(
        self, pages: Mapping[CacheKind, int], *, page_size: int, token_budget: int, prefix_caching: bool
    ) -> None:
        self._groups = [
            PagedGroup(kind, count, page_size, token_budget) for kind, count in pages.items() if kind != STATE
        ]
        self._states = StateGroup(pages[STATE], page_size) if STATE in pages else None
        self._all_groups: list[PagedGroup | StateGroup] = (
            [*self._groups, self._states] if self._states else [*self._groups]
        )
        self._trims = any(kind.span or kind == STATE for kind in pages)
        self._page_size = page_size
        self._prefix_caching = prefix_caching
        # Only a group that keeps every token tells which prefixes are shared, so demotion needs one.
        self._whole_groups = [group for group in self._groups if not group.kind.span]
        self._demotes = prefix_caching and 0 < len(self._whole_groups) < len(self._groups)
        self._resume_points: dict[Sequence, list[int]] = {}  # of running sequences, if it demotes

    @property
    def pools(self) -> list[PagePool]:
        return [group.pool for group in self._all_groups]

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - pool.free / pool.count for pool in self.pools)

    def clear(self) -> None:
        """Frees every page, and forgets what it holds."""
        for group in self._all_groups:
            group.pool = PagePool(group.pool.count)
        self._resume_points.clear()

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence its longest cached prefix. False if its tokens so far would not fit."""
        prefix = shared_prefix = 0
        if self._prefix_caching and not sequence.prompt_logprobs_left:  # cached tokens yield no logprobs
            # The last token is always computed, as its logits are needed.
            limit = (sequence.length - 1) // self._page_size
            prefix = shared_prefix = _longest_prefix(self._groups, self._digests(sequence, limit), limit)
            if self._states:
                prefix = _longest_prefix(self._all_groups, sequence.digests, shared_prefix)
        digests = sequence.digests[:prefix]
        if self._states and not self._states.has_room(digests):
            return False
        cached = {group: group.cached_pages(digests) for group in self._groups}
        for group, pages in cached.items():
            shared = sum(group.pool.ref_counts[page] > 0 for page in pages)  # these take no free page
            if group.pages_to_start(prefix, sequence.length) - shared > group.pool.free:
                return False
        for group, pages in cached.items():
            for page in pages:
                group.pool.share(page)
        sequence.tables = [group.new_table(prefix, pages) for group, pages in cached.items()]
        if self._states:
            sequence.state = self._states.new_table(digests)
            if self._prefix_caching:
                prompt_pages = sequence.prompt_length // self._page_size
                sequence.state.borders = self._states.snapshot_borders(prefix, shared_prefix, prompt_pages)
        if self._demotes:
            self._resume_points[sequence] = self._likely_prefixes(sequence, prefix)
        sequence.computed = prefix * self._page_size
        return True

    def next_stop(self, sequence: Sequence) -> int:
        """How far the sequence's next chunk may reach."""
        if sequence.state:
            for border in sequence.state.borders:
                if border > sequence.computed:
                    return border
        return sequence.length

    def trim(self, sequences: list[Sequence]) -> None:
        """Frees the pages that these sequences' next steps will not read: old windows and snapshots.

        A step that is still running may read them. That is safe, as any step that reuses them runs after it.
        """
        if not self._trims:
            return
        for sequence in sequences:
            if self._states and sequence.state:
                self._states.trim(sequence.state)
            self._offer_full_pages(sequence, sequence.computed)
            for group, table in zip(self._groups, sequence.tables, strict=True):
                first = table.first
                group.trim(table, sequence.computed - sequence.unconfirmed)
                if self._demotes and table.first > first:
                    group.demote(sequence.digests, range(first, table.first), self._resume_points[sequence])

    def has_room(self, sequence: Sequence, stop: int) -> bool:
        pages = len(sequence.tables[0].pages)
        if stop <= pages * self._page_size:
            return True
        missing = -(-stop // self._page_size) - pages
        return missing <= min([group.pool.free for group in self._groups])

    def reserve(self, stops: Mapping[Sequence, int]) -> bool:
        """Takes pages for drafts, up to each sequence's stop: for all the sequences, or for none."""
        wanted = {sequence: -(-stop // self._page_size) for sequence, stop in stops.items()}
        missing = sum(max(pages - len(sequence.tables[0].pages), 0) for sequence, pages in wanted.items())
        if missing > min(group.pool.free for group in self._groups):
            return False
        for sequence, pages in wanted.items():
            for group, table in zip(self._groups, sequence.tables, strict=True):
                group.extend(table, pages)
        return True

    def claim_draft_rows(self, sequence: Sequence, stop: int) -> range:
        """The positions before `stop` that a draft model's cache may lack. They now count as written.

        A page from the prefix cache has the draft's rows only if some sequence drafted while it held it.
        """
        start = sequence.draft_computed
        sequence.draft_computed = stop
        for index in range(start // self._page_size, stop // self._page_size):
            pages = [
                (group.pool, table.pages[index])
                for group, table in zip(self._groups, sequence.tables, strict=True)
                if not group.kind.span  # a draft model's layers keep every token
            ]
            is_next = start // self._page_size == index
            if is_next and all(pool.has_draft_rows[page] for pool, page in pages):
                start = (index + 1) * self._page_size
            for pool, page in pages:
                pool.has_draft_rows[page] = True
        return range(start, stop)

    def extend(self, sequence: Sequence, stop: int) -> None:
        """Takes pages for the step that computes the sequence's tokens up to `stop`."""
        start = sequence.computed
        if stop - start == 1 and start % self._page_size:
            return  # most steps decode within a page, where nothing changes
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.extend(table, -(-stop // self._page_size))
        # Each layer writes a whole step's keys before it reads any, so pages can be shared at once.
        # But a decode step may do both in one kernel, so a page that a single token fills must wait.
        self._offer_full_pages(sequence, stop if stop - start > 1 else start)
        if sequence.state:
            self._keep_snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        self._offer_full_pages(sequence, sequence.computed)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.release(table)
        if self._states and sequence.state:
            self._states.release(sequence.state)
        self._resume_points.pop(sequence, None)
        sequence.tables = []
        sequence.state = None
        sequence.computed = 0
        sequence.draft_computed = 0

    def _likely_prefixes(self, sequence: Sequence, cached_prefix: int) -> list[int]:
        """Where a later request may resume, in pages: after what others share, or near the prompt's end."""
        prompt_pages = sequence.prompt_length // self._page_size
        digests = self._digests(sequence, prompt_pages)
        shared_prefix = _longest_prefix(self._whole_groups, digests, prompt_pages)
        near_end = [prompt_pages - FALLBACK_PAGES, prompt_pages - NEAR_END_PAGES, prompt_pages]
        return [cached_prefix, shared_prefix, *near_end]

    def _keep_snapshot(self, sequence: Sequence) -> None:
        """Caches the sequence's state as it is before its next step, if a snapshot is due at this position.

        While drafts are unconfirmed, the host does not know the position, so there is no snapshot.
        """
        assert self._states and sequence.state
        position = sequence.computed
        is_known = sequence.unconfirmed == 0
        if (
            is_known
            and self._prefix_caching
            and self._states.wants_snapshot(sequence.state, position, sequence.prompt_length)
        ):
            pages = position // self._page_size
            self._states.keep_snapshot(sequence.state, self._digests(sequence, pages)[pages - 1], position)

    def _offer_full_pages(self, sequence: Sequence, tokens: int) -> None:
        """Offers the prefix cache the pages that the sequence's first `tokens` tokens fill.

        Only tokens that the host has read count, so no page with a rejected draft is offered.
        """
        full = min(tokens, len(sequence.token_ids)) // self._page_size
        if self._prefix_caching and full > sequence.tables[0].offered:
            digests = self._digests(sequence, full)
            for group, table in zip(self._groups, sequence.tables, strict=True):
                group.offer(table, digests, full)

    def _digests(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The sequence's digests, for at least `pages` pages.

        The hash is cryptographic, since a collision would hand one user another's context.
        """
        digests = sequence.digests
        size = self._page_size
        for index in range(len(digests), pages):
            tokens = array("i", sequence.token_ids[index * size : (index + 1) * size])
            # The first byte differs, so that no salt can imitate a page's digest.
            before = b"p" + digests[-1] if digests else b"s" + sequence.salt
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests


def _longest_prefix(groups: Collection[PagedGroup | StateGroup], digests: list[bytes], limit: int) -> int:
    """In pages. A group that has one prefix need not have a shorter one, so this repeats until all agree."""
    while True:
        prefixes = {group.longest_prefix(digests, limit) for group in groups}
        limit = min(prefixes)
        if len(prefixes) == 1:
            return limit
