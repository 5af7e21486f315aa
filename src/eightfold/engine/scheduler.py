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
        self._page_size, self._prefix_caching = page_size, prefix_caching
        self._max_sequences, self._token_budget = max_sequences, token_budget
        self._max_adapters, self._arrivals = max_adapters, 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, self._arrivals = self._arrivals, self._arrivals + 1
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
        """The next step. The caller must launch it, and give each sampled token to `sampled`."""
        chunks: list[Chunk] = []
        budget, preemptions = self._token_budget, self.preemptions
        for sequence in self.running:  # preemption shortens this list from its end
            count = min(sequence.length - sequence.computed, budget)
            if count == 0 or sequence.length >= sequence.max_length:
                continue
            if self._make_room(sequence, sequence.computed + count):
                chunks.append(self._advance(sequence, count))
                budget -= count

        # After a preemption, admitting anyone would only bring on the next.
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
        """Preempts the youngest until `sequence` can hold `tokens`. False if that took `sequence` itself."""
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

        One that finds no slot lets those pass that were waiting by then. Later ones with an adapter stay
        behind it, so a busy adapter cannot keep its slot for ever.
        """
        in_use, last_to_pass = None, self._arrivals
        for sequence in self.waiting:
            if sequence.adapter is None:
                return sequence
            in_use = in_use or {other.adapter for other in self.running} - {None}
            has_slot = sequence.adapter in in_use or len(in_use) < self._max_adapters
            if has_slot and sequence.arrival <= last_to_pass:
                return sequence
            if sequence.passed_by is None:
                sequence.passed_by = self._arrivals - 1
            last_to_pass = min(last_to_pass, sequence.passed_by)
        return None

    def _admit_next(self) -> bool:
        """Starts the next in line, if all of its tokens so far would fit."""
        if len(self.running) >= self._max_sequences or (sequence := self._next_in_line()) is None:
            return False
        cached = []
        if self._prefix_caching and not sequence.unscored:  # cached tokens would yield no logprobs
            # The last token is always computed, as its logits are needed.
            cached = self.pool.find(self._digests(sequence, (sequence.length - 1) // self._page_size))
        in_use = sum(self.pool.holders[page] > 0 for page in cached)
        if self._pages_for(sequence.length) - in_use > self.pool.free:
            return False
        for page in cached:
            self.pool.share(page)
        sequence.pages.extend(cached)
        sequence.published, sequence.computed = len(cached), len(cached) * self._page_size
        if sequence.reused is None:
            sequence.reused, sequence.admitted = sequence.computed, time.monotonic()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        while len(sequence.pages) < self._pages_for(stop):
            sequence.pages.append(self.pool.allocate())
        # Each layer writes a whole step's keys before it reads any, so pages can be shared at once.
        # But a decode step may do both in one kernel, so a page that a single token fills must wait.
        sequence.computed = stop if count > 1 else start
        self._publish(sequence)
        sequence.computed = stop

        scores = sequence.unscored[: max(stop + 1 - sequence.unscored.start, 0)]  # row p predicts token p + 1
        sequence.unscored = sequence.unscored[len(scores) :]
        samples = stop == sequence.length
        sequence.pending += samples
        return Chunk(sequence, start, stop, samples, scores)

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        for page in reversed(sequence.pages):  # a prefix outlasts its continuation, which is useless alone
            self.pool.release(page)
        del sequence.pages[:]
        sequence.computed = sequence.published = 0

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.token_ids)) // self._page_size
        if self._prefix_caching and full > sequence.published:
            digests = self._digests(sequence, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.pages[index], digests[index])
            sequence.published = full

    def _digests(self, sequence: Sequence, pages: int) -> list[bytes]:
        """The hash is cryptographic, since a collision would hand one user another's context."""
        digests, size = sequence.digests, self._page_size
        for index in range(len(digests), pages):
            tokens = array("i", sequence.token_ids[index * size : (index + 1) * size])
            # The first byte keeps a salt from passing for a page.
            before = b"p" + digests[-1] if digests else b"s" + sequence.salt
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests[:pages]
