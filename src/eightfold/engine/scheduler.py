"""Continuous batching under one token budget.

There are no prefill and decode phases. Each step gives every sequence as many of its uncomputed tokens as the
budget allows: the lowest `priority` first, and among equals the oldest. The scheduler runs one step ahead of
the results: it counts a sampled token before it knows which token that is, and a draft before it knows
whether it is accepted.
"""

import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter

from eightfold.engine.kv_cache.manager import CacheManager
from eightfold.engine.sequence import Chunk, Sequence
from eightfold.engine.speculative.policy import DraftPolicy


class WaitingQueue:
    """One line for each priority. It iterates in the order of admission."""

    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[Sequence, None]] = {}
        self._priorities: list[int] = []  # the keys of `_lines`, sorted
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._lines[priority]

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.priority, ())

    def add(self, sequence: Sequence, first_in_line: bool = False) -> None:
        if sequence.priority not in self._lines:
            self._lines[sequence.priority] = OrderedDict()
            insort(self._priorities, sequence.priority)
        line = self._lines[sequence.priority]
        line[sequence] = None
        line.move_to_end(sequence, last=not first_in_line)
        self._count += 1

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.priority]
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        *,
        max_sequences: int,
        token_budget: int,
        max_adapters: int = 1,
        draft_policy: DraftPolicy | None = None,
    ) -> None:
        self.cache = cache
        self.draft_policy = draft_policy
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by priority, and then in the order of admission
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._free_slots = list(range(max_sequences))
        self._token_budget = token_budget
        self._max_adapters = max_adapters
        self._arrivals = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = self._arrivals
        self._arrivals += 1
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Frees a finished or aborted sequence's slot and pages.

        A launched step may still use them. That is safe, as their next owner's step runs after it.
        """
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release(sequence)

    def clear(self) -> None:
        """Drops every sequence, and forgets what the pages hold."""
        self.cache.clear()
        self.waiting = WaitingQueue()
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
            if count == 0 or sequence.length - sequence.unconfirmed >= sequence.max_length:
                continue
            if self._make_room(sequence, sequence.computed + count):
                chunks.append(self._advance(sequence, count))
                budget -= count

        # After a preemption, admitting a sequence would only cause another preemption.
        while self.waiting and budget and self.preemptions == preemptions:
            admitted = self._admit_next()
            if admitted is None:
                break
            count = min(self.cache.next_stop(admitted) - admitted.computed, budget)
            chunks.append(self._advance(admitted, count))
            budget -= count
        return self._speculate(chunks, self.draft_policy) if self.draft_policy else chunks

    @staticmethod
    def sampled(sequence: Sequence, token: int) -> None:
        sequence.pending -= 1
        sequence.token_ids.append(token)

    def verified(self, sequence: Sequence, num_draft_tokens: int, proposed: int, accepted: int) -> None:
        """Call it before `sampled` gets the step's tokens. `proposed` of the draft's rows held a token."""
        assert self.draft_policy is not None
        self.draft_policy.record_result(num_draft_tokens, proposed, accepted)
        rejected = num_draft_tokens - accepted
        sequence.unconfirmed -= num_draft_tokens
        sequence.pending -= rejected
        if sequence.tables:  # a preempted sequence starts over
            sequence.computed -= rejected

    def _speculate(self, chunks: list[Chunk], policy: DraftPolicy) -> list[Chunk]:
        """Adds the drafts that this step verifies, and settles how many it makes. Drafts never preempt."""
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        if not sequences:
            policy.record_untimed_step()
            return chunks
        # A constraint's mask is only known for the first row, since the host has not read the drafts.
        if all(sequence.constraint for sequence in sequences):
            for sequence in sequences:
                sequence.held_draft_tokens = 0
            policy.record_untimed_step()
            return chunks

        only_decodes = all(chunk.samples and chunk.stop == chunk.start + 1 for chunk in chunks)
        num_to_verify = self._count_to_verify(sequences, policy) if only_decodes else 0
        if num_to_verify:
            chunks = [self._add_drafts(chunk, num_to_verify, policy) for chunk in chunks]

        # An unfinished prefill goes on in the next step, which then cannot verify drafts.
        prefill_goes_on = len(sequences) < len(chunks)
        num_to_draft = 0 if prefill_goes_on else self._count_to_draft(sequences, policy)
        if num_to_draft and policy.draft_falls_behind:
            chunks = [self._add_catch_up(chunk) for chunk in chunks]
        for sequence in sequences:
            sequence.held_draft_tokens = num_to_draft

        if only_decodes:
            catches_up = any(chunk.catch_up for chunk in chunks)
            policy.record_step(len(sequences), num_to_verify, num_to_draft, catches_up)
        else:
            policy.record_untimed_step()
        return chunks

    def _count_to_verify(self, sequences: list[Sequence], policy: DraftPolicy) -> int:
        """How many draft tokens this step verifies for each sequence."""
        held_by_all = min(sequence.held_draft_tokens for sequence in sequences)
        return self._longest_that_fits(sequences, policy, held_by_all)

    def _count_to_draft(self, sequences: list[Sequence], policy: DraftPolicy) -> int:
        """How many draft tokens this step makes for each sequence."""
        # A catch-up takes its tokens from the host, which has yet to read those of a launched verify step.
        if policy.draft_falls_behind and any(
            sequence.unconfirmed and not sequence.held_draft_tokens for sequence in sequences
        ):
            return 0
        chosen = policy.choose(len(sequences))
        # A proposer also runs the newest token, which comes before its drafts.
        return self._longest_that_fits(sequences, policy, chosen, extra=1)

    def _longest_that_fits(
        self, sequences: list[Sequence], policy: DraftPolicy, limit: int, extra: int = 0
    ) -> int:
        """The longest draft up to `limit` for which every sequence gets pages, with `extra` tokens more."""
        for length in filter(None, policy.draft_lengths(len(sequences), limit)):
            stops = {sequence: sequence.computed + length + extra for sequence in sequences}
            if max(stops.values()) < policy.context and self.cache.reserve(stops):
                return length
        return 0

    @staticmethod
    def _add_drafts(chunk: Chunk, count: int, policy: DraftPolicy) -> Chunk:
        sequence = chunk.sequence
        sequence.computed += count
        sequence.pending += count
        sequence.unconfirmed += count
        accept_limit = 0 if sequence.constraint else policy.accept_limit(count)
        return chunk._replace(stop=chunk.stop + count, num_draft_tokens=count, accept_limit=accept_limit)

    def _add_catch_up(self, chunk: Chunk) -> Chunk:
        """For a step in which a draft model drafts: adds the tokens that it has not run."""
        sequence = chunk.sequence
        # The pass that drafts begins with this step's last accepted token, so the catch-up stops before it.
        missing = self.cache.claim_draft_rows(sequence, sequence.computed - sequence.unconfirmed - 1)
        if sequence.held_draft_tokens:  # it drafted in its last step, and that wrote these rows
            return chunk
        return chunk._replace(catch_up=missing)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the last in `running` until `tokens` fit. False if `sequence` itself was preempted."""
        while not self.cache.has_room(sequence, tokens):
            victim = self.running.pop()
            self._release(victim)
            self.waiting.add(victim, first_in_line=True)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _next_in_line(self) -> Sequence | None:
        """The first waiting sequence that needs no adapter, or whose adapter can have a slot.

        If a sequence's adapter has no free slot, sequences already queued may overtake it. Later LoRA
        sequences may not, so only a more urgent priority can starve it.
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

    def _admit_next(self) -> Sequence | None:
        """Starts the next waiting sequence, if all of its tokens so far would fit in the KV cache."""
        if not self._free_slots:
            return None
        sequence = self._next_in_line()
        if sequence is None or not self.cache.admit(sequence):
            return None
        if sequence.cached_tokens is None:  # it is admitted for the first time
            sequence.cached_tokens = sequence.computed
            sequence.admitted = time.monotonic()
        self.waiting.remove(sequence)
        sequence.slot = self._free_slots.pop()
        sequence.settings_sent = False
        sequence.tokens_sent = False
        sequence.held_draft_tokens = 0
        insort(self.running, sequence, key=attrgetter("priority"))
        return sequence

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
