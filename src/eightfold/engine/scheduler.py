"""Continuous batching under one token budget.

There are no prefill and decode phases. Each step gives every sequence, oldest first, as many of its
uncomputed tokens as the budget allows. The scheduler runs one step ahead of the results: it counts a
sampled token before it knows which token that is.
"""

import time
from collections import OrderedDict

from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(
        self, cache: CacheManager, *, max_sequences: int, token_budget: int, max_adapters: int = 1
    ) -> None:
        self.cache = cache
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._free_slots = list(range(max_sequences))
        self._token_budget = token_budget
        self._max_adapters = max_adapters
        self._arrivals = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals
        self._arrivals += 1
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees a finished or aborted sequence's slot and pages.

        A launched step may still use them. That is safe, as their next owner's step runs after it.
        """
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def clear(self) -> None:
        """Drops every sequence, and forgets what the pages hold."""
        self.cache.clear()
        self.waiting.clear()
        self.running.clear()
        self._free_slots = list(range(self._max_sequences))

    def schedule(self) -> list[Chunk]:
        """Returns the next step. The caller must launch it, and give each sampled token to `sampled`."""
        chunks: list[Chunk] = []
        budget = self._token_budget
        preemptions = self.preemptions
        self.cache.trim(self.running)
        for sequence in self.running:  # preemption shortens this list from its end
            count = min(self.cache.next_stop(sequence) - sequence.computed, budget)
            if count == 0 or sequence.length >= sequence.max_length:
                continue
            if self._make_room(sequence, sequence.computed + count):
                chunks.append(self._advance(sequence, count))
                budget -= count

        # After a preemption, admitting a sequence would only cause another preemption.
        while self.waiting and budget and self.preemptions == preemptions and self._admit_next():
            sequence = self.running[-1]
            count = min(self.cache.next_stop(sequence) - sequence.computed, budget)
            chunks.append(self._advance(sequence, count))
            budget -= count
        return chunks

    @staticmethod
    def sampled(sequence: Sequence, token: int) -> None:
        sequence.pending -= 1
        sequence.token_ids.append(token)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the youngest sequences until `tokens` fit. False if `sequence` itself was preempted."""
        while not self.cache.has_room(sequence, tokens):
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
        if not self._free_slots:
            return False
        sequence = self._next_in_line()
        if sequence is None or not self.cache.admit(sequence):
            return False
        if sequence.cached_tokens is None:  # it is admitted for the first time
            sequence.cached_tokens = sequence.computed
            sequence.admitted = time.monotonic()
        del self.waiting[sequence]
        sequence.slot = self._free_slots.pop()
        sequence.settings_sent = False
        self.running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.computed
        stop = start + count
        self.cache.extend(sequence, stop)
        sequence.computed = stop

        # Row p predicts token p + 1, so this chunk yields prompt logprobs up to and including `stop`.
        left = sequence.prompt_logprobs_left
        logprob_positions = left[: max(stop + 1 - left.start, 0)]
        sequence.prompt_logprobs_left = left[len(logprob_positions) :]
        samples = stop == sequence.length
        sequence.pending += samples
        return Chunk(sequence, start, stop, samples, logprob_positions)
