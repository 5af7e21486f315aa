"""Continuous batching under one token budget.

There are no prefill and decode phases. Each step gives every sequence, oldest first, as many of its
uncomputed tokens as the budget allows. The scheduler runs one step ahead of the results: it counts a
sampled token before it knows which token that is.
"""

import hashlib
import time
from array import array
from collections import OrderedDict

from eightfold.engine.kv_cache import PagePool
from eightfold.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(
        self,
        *,
        pages: int,
        page_size: int,
        max_sequences: int,
        token_budget: int,
        prefix_caching: bool,
        max_adapters: int = 1,
    ) -> None:
        """The pages must hold the longest sequence, so that the oldest one can always finish."""
        self.pool = PagePool(pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._page_size = page_size
        self._prefix_caching = prefix_caching
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        self._max_adapters = max_adapters
        self._arrivals = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals
        self._arrivals += 1
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees a finished or aborted sequence's pages.

        A launched step may still use them. That is safe, as their next owner's step runs after it.
        """
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def clear(self) -> None:
        """Drops every sequence, and forgets what the pages hold."""
        self.pool = PagePool(self.pool.count)
        self.waiting.clear()
        self.running.clear()

    def schedule(self) -> list[Chunk]:
        """Returns the next step. The caller must launch it, and give each sampled token to `sampled`."""
        chunks: list[Chunk] = []
        budget = self._token_budget
        preemptions = self.preemptions
        for sequence in self.running:  # preemption shortens this list from its end
            count = min(sequence.length - sequence.computed, budget)
            if count == 0 or sequence.length >= sequence.max_length:
                continue
            if self._make_room(sequence, sequence.computed + count):
                chunks.append(self._advance(sequence, count))
                budget -= count

        # After a preemption, admitting a sequence would only cause another preemption.
        while self.waiting and budget and self.preemptions == preemptions and self._admit_next():
            sequence = self.running[-1]
            count = min(sequence.length - sequence.computed, budget)
            chunks.append(self._advance(sequence, count))
            budget -= count
        return chunks

    @staticmethod
    def sampled(sequence: Sequence, token: int) -> None:
        sequence.pending -= 1
        sequence.token_ids.append(token)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the youngest sequences until `tokens` fit. False if `sequence` itself was preempted."""
        while self._pages_for(tokens) - len(sequence.pages) > self.pool.free:
            victim = self.running.pop()
            self._release(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _next_in_line(self) -> Sequence | None:
        """The oldest waiting sequence that needs no adapter, or whose adapter can have a slot.

        If a sequence's adapter has no free slot, sequences already queued may overtake it. Later LoRA
        sequences may not, so it cannot starve.
        """
        adapters_in_use = None
        last_overtaker = self._arrivals
        for sequence in self.waiting:
            if sequence.adapter is None:
                return sequence
            if adapters_in_use is None:
                adapters_in_use = {other.adapter for other in self.running} - {None}
            has_slot = sequence.adapter in adapters_in_use or len(adapters_in_use) < self._max_adapters
            if has_slot and sequence.arrival <= last_overtaker:
                return sequence
            if sequence.last_overtaker is None:
                sequence.last_overtaker = self._arrivals - 1
            last_overtaker = min(last_overtaker, sequence.last_overtaker)
        return None

    def _admit_next(self) -> bool:
        """Starts the next waiting sequence, if all of its tokens so far would fit in the KV cache."""
        if len(self.running) >= self._max_sequences:
            return False
        sequence = self._next_in_line()
        if sequence is None:
            return False
        cached = []
        if self._prefix_caching and not sequence.prompt_logprobs_left:  # cached tokens yield no logprobs
            # The last token is always computed, as its logits are needed.
            cached = self.pool.find(self._digests(sequence, (sequence.length - 1) // self._page_size))
        shared = sum(self.pool.ref_counts[page] > 0 for page in cached)  # these take no free page
        if self._pages_for(sequence.length) - shared > self.pool.free:
            return False
        for page in cached:
            self.pool.share(page)
        sequence.pages.extend(cached)
        sequence.offered_pages = len(cached)
        sequence.computed = len(cached) * self._page_size
        if sequence.cached_tokens is None:  # it is admitted for the first time
            sequence.cached_tokens = sequence.computed
            sequence.admitted = time.monotonic()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.computed
        stop = start + count
        while len(sequence.pages) < self._pages_for(stop):
            sequence.pages.append(self.pool.allocate())
        # Each layer writes a whole step's keys before it reads any, so pages can be shared at once.
        # But a decode step may do both in one kernel, so a page that a single token fills must wait.
        self._cache_full_pages(sequence, stop if count > 1 else start)
        sequence.computed = stop

        # Row p predicts token p + 1, so this chunk yields prompt logprobs up to and including `stop`.
        left = sequence.prompt_logprobs_left
        logprob_positions = left[: max(stop + 1 - left.start, 0)]
        sequence.prompt_logprobs_left = left[len(logprob_positions) :]
        samples = stop == sequence.length
        sequence.pending += samples
        return Chunk(sequence, start, stop, samples, logprob_positions)

    def _release(self, sequence: Sequence) -> None:
        self._cache_full_pages(sequence, sequence.computed)
        # Later pages are released first, and so evicted first: they are useless without the earlier ones.
        for page in reversed(sequence.pages):
            self.pool.release(page)
        del sequence.pages[:]
        sequence.computed = 0
        sequence.offered_pages = 0

    def _cache_full_pages(self, sequence: Sequence, tokens: int) -> None:
        """Offers the prefix cache the pages that the sequence's first `tokens` tokens fill."""
        full = min(tokens, len(sequence.token_ids)) // self._page_size
        if self._prefix_caching and full > sequence.offered_pages:
            digests = self._digests(sequence, full)
            for index in range(sequence.offered_pages, full):
                self.pool.cache_page(sequence.pages[index], digests[index])
            sequence.offered_pages = full

    def _digests(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The hash is cryptographic, since a collision would hand one user another's context."""
        digests = sequence.digests
        size = self._page_size
        for index in range(len(digests), pages):
            tokens = array("i", sequence.token_ids[index * size : (index + 1) * size])
            # The first byte differs, so that no salt can imitate a page's digest.
            before = b"p" + digests[-1] if digests else b"s" + sequence.salt
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests[:pages]
