"""The canary's made-up batch. Every step of it is cut to the engine's limits."""

from array import array
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

from eightfold.config.sampling_params import SamplingParams
from eightfold.engine.runner.limits import Limits
from eightfold.engine.sequence import NULL_STATE, Chunk, PageTable, Sequence, StateTable
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.op import BUCKETS
from eightfold.layers.cache_kind import STATE
from eightfold.models.decoder import Decoder

_FAR_POSITION = 3000  # far enough for decode attention to split its keys
_DECODES = 2  # after each short prompt
_SAMPLING = SamplingParams(top_p=0.9, logprobs=2)


class CanaryStep(NamedTuple):
    chunks: list[Chunk]
    every_layer: bool = False  # compare every layer's kernels, and not only the first calls of each


class CanaryBatch:
    """It uses the first `pages` pages of each group of tokens, and the first `states` recurrent states."""

    def __init__(self, model: Decoder, limits: Limits, pages: int, states: int) -> None:
        self._config = model.config
        self._kinds = [group.kind for group in model.cache_groups if group.kind != STATE]
        self._limits = limits
        self._pages = pages
        self._states = states
        dummies = []
        if model.adapters:
            seeds = range(min(model.adapters.count, 2))
            dummies = [model.adapters.dummy_adapter(seed, model.device.torch) for seed in seeds]
        self._adapters = [*dummies, None]

    def steps(self) -> Iterator[CanaryStep]:
        """No step overwrites a state that it reads, so a step can run any number of times."""
        for step in self._steps():
            for chunk in step.chunks:
                state = chunk.sequence.state
                if state:
                    # A sequence takes turns between two neighbouring pages.
                    state.source = state.target if chunk.start > 0 else NULL_STATE
                    state.target ^= 1
            yield step

    def _steps(self) -> Iterator[CanaryStep]:
        sequences = self._short_sequences()
        prefills = [Chunk(sequence, 0, sequence.length - _DECODES, False) for sequence in sequences]
        for chunks in _within_budget(prefills, self._limits.tokens):
            yield CanaryStep(chunks, every_layer=True)
        for remaining in range(_DECODES, 0, -1):
            decodes = [_decode(sequence, sequence.length - remaining) for sequence in sequences]
            yield CanaryStep(decodes, every_layer=remaining == 1)
        yield from self._far_steps(full_page=sequences[0].tables[0].pages[0])
        yield from self._verify_steps()
        yield from self._prefill_in_each_bucket()

    def _short_sequences(self) -> list[Sequence]:
        """The first prompt ends just short of a page border, and decodes across it."""
        count = min(self._limits.sequences, max(self._pages // 2, 1))
        if self._states:
            count = min(count, self._states // 2)
        sequences = []
        for index, length in enumerate([PAGE_SIZE - 1, PAGE_SIZE + 3, 3][:count]):
            pages = [2 * index + 1, 2 * index] if self._pages > 1 else [0]  # out of order on purpose
            sequences.append(self._sequence(min(length + _DECODES, self._limits.context), pages, index))
        for sequence, adapter in zip(sequences, cycle(self._adapters)):
            sequence.adapter = adapter
        return sequences

    def _far_steps(self, full_page: int) -> Iterator[CanaryStep]:
        """A far position, and the end of the first chunk or window: in a prefill, and in decodes.

        The context before them is `full_page` over and over.
        """
        context = self._limits.context
        attention_borders = [kind.span for kind in self._kinds if kind.span]
        for border in sorted({min(_FAR_POSITION, context - 2), *attention_borders}):
            length = border + 2
            if not PAGE_SIZE < length <= context or self._pages <= 3:
                continue
            full_pages = max(border - 2, 0) // PAGE_SIZE
            sequence = self._sequence(length, [full_page] * full_pages + [self._pages - 1, self._pages - 2])
            tail = Chunk(sequence, full_pages * PAGE_SIZE, length, False)
            yield from map(CanaryStep, _within_budget([tail], self._limits.tokens))
            for position in range(border - 1, length):
                yield CanaryStep([_decode(sequence, position)])

    def _verify_steps(self) -> Iterator[CanaryStep]:
        """With speculation: a short prompt, and then drafts that cross a page border."""
        limits = self._limits
        prompt = PAGE_SIZE - 1
        for count in limits.draft_lengths:
            length = prompt + 1 + count
            if count >= limits.verify_tokens or length > min(limits.context, self._pages * PAGE_SIZE):
                continue
            sequence = self._sequence(length, list(range(self._pages)))
            yield from map(CanaryStep, _within_budget([Chunk(sequence, 0, prompt, False)], limits.tokens))
            yield CanaryStep(
                [Chunk(sequence, prompt, length, True, num_draft_tokens=count, accept_limit=count)]
            )

    def _prefill_in_each_bucket(self) -> Iterator[CanaryStep]:
        """So that every GEMM kernel runs."""
        longest = min(self._limits.tokens, self._limits.context, self._pages * PAGE_SIZE)
        for bucket in BUCKETS:
            if bucket.low <= longest:
                sequence = self._sequence(bucket.low, list(range(self._pages)))
                yield CanaryStep([Chunk(sequence, 0, bucket.low, False)])

    def _sequence(self, length: int, pages: list[int], index: int = 0) -> Sequence:
        """`index` picks its slot and states. Past position 0, it goes on from an earlier one's state."""
        token_ids = [7919 * (position + length) % self._config.vocabulary for position in range(length)]
        sequence = Sequence(token_ids, length, _SAMPLING, seed=index, slot=index)
        sequence.adapter = self._adapters[0]
        if self._states:
            sequence.state = StateTable(target=2 * index)
        used = pages[: cdiv(length, PAGE_SIZE)]
        for group in range(len(self._kinds)):
            # Each group has other pages, so that reading another group's table shows.
            sequence.tables.append(PageTable(array("i", [(page + group) % self._pages for page in used])))
        return sequence


def _decode(sequence: Sequence, position: int) -> Chunk:
    return Chunk(sequence, position, position + 1, samples=True)


def _within_budget(chunks: list[Chunk], budget: int) -> Iterator[list[Chunk]]:
    """The same tokens, in steps of at most `budget`."""
    step: list[Chunk] = []
    room = budget
    for chunk in chunks:
        start = chunk.start
        while start < chunk.stop:
            stop = min(chunk.stop, start + room)
            step.append(chunk._replace(start=start, stop=stop))
            room -= stop - start
            start = stop
            if room == 0:
                yield step
                step = []
                room = budget
    if step:
        yield step
