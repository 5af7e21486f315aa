"""All that the host says of a step, in one fixed device buffer that one copy fills.

Lengths, next tokens and page tables stay on the device, so a decode step sends a few integers a sequence.
"""

from array import array
from functools import lru_cache
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eightfold.dispatch import Binding
from eightfold.engine.runner.limits import Limits
from eightfold.engine.runner.shapes import MIXED, Shape
from eightfold.engine.sequence import NULL_STATE, Chunk
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.kernels.sampling.logprobs.op import NO_TOP, top_for_op
from eightfold.kernels.step.op import FROM_DEVICE, PADDING, Schedule, SlotTables, StepInputs, aligned
from eightfold.layers.cache_kind import STATE, CacheKind
from eightfold.layers.step import Phase, Step

Column = TypeVar("Column")


class SampledRows(NamedTuple, Generic[Column]):
    """An entry for each sequence that samples, and then padding, which has the spare slot."""

    rows: Column  # of the forward pass's result. A verify step's head changes it to the last accepted row
    slots: Column
    tops: Column  # for the `logprobs` op
    accept_limits: Column  # the most drafts that it may accept


class _Sections(NamedTuple, Generic[Column]):
    """The parts of the buffer, in order. `Schedule` describes those that have no comment here."""

    sampled: list[Column]  # those of `SampledRows`. They come first, so their offsets never change
    query_start: Column
    slots: Column
    starts: Column
    token_ids: Column
    following: Column  # where a prefill stops short, the token after its last row; else -1. Only for drafts
    adapters: Column  # each token's LoRA slot. Empty without LoRA
    states: list[Column]  # each sequence's source and its target. Neither without recurrent layers
    first_entries: Column
    entry_start: Column
    entries: Column  # last, so that only the part in use is copied


class _Layout:
    """Where the sections lie for one shape."""

    def __init__(self, shape: Shape, limits: Limits, groups: int, lora: bool, states: bool) -> None:
        self.entries_start = 0
        tokens = shape.tokens
        sequences = shape.sequences
        self._slices = _Sections(
            sampled=[self._take(limits.sequences) for _ in SampledRows._fields],
            query_start=self._take(sequences + 1),
            slots=self._take(sequences),
            starts=self._take(sequences),
            token_ids=self._take(tokens),
            following=self._take(tokens if limits.draft_lengths else 0),
            adapters=self._take(tokens if lora else 0),
            states=[self._take(sequences) for _ in range(2 if states else 0)],
            first_entries=self._take(sequences * groups),
            entry_start=self._take(sequences * groups + 1),
            entries=slice(self.entries_start, None),
        )

    def split(self, buffer: Any) -> _Sections[Any]:
        """Views of a NumPy array or of a tensor."""
        return _Sections._make(
            [buffer[part] for part in where] if isinstance(where, list) else buffer[where]
            for where in self._slices
        )

    def _take(self, size: int) -> slice:
        start = self.entries_start
        self.entries_start += aligned(size)
        return slice(start, start + size)


_layout = lru_cache(maxsize=256)(_Layout)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies to the device without waiting for the steps that are queued there."""
    return _staged(values, device).to(device, non_blocking=True)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class StepBuffer:
    """The slots' lengths and next tokens come before the sections, so one broadcast sends them all."""

    def __init__(
        self, limits: Limits, kinds: list[CacheKind], device: torch.device, lora: bool = False
    ) -> None:
        self._limits = limits
        self._kinds = [kind for kind in kinds if kind != STATE]
        self._has_states = STATE in kinds
        self._lora = lora

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        pages = zeros(len(self._kinds), limits.sequences, aligned(cdiv(limits.context, PAGE_SIZE)))
        next_tokens_start = aligned(limits.slots)
        next_tokens_size = limits.slots * (1 + limits.max_draft_tokens)
        self._sections_start = next_tokens_start + aligned(next_tokens_size)
        largest = self._layout_of(Shape(limits.tokens, limits.sequences + 1, MIXED))
        self._buffer = zeros(self._sections_start + largest.entries_start + pages.numel())
        next_tokens = self._buffer.narrow(0, next_tokens_start, next_tokens_size).view(limits.slots, -1)
        self.tables = SlotTables(self._buffer[: limits.slots], next_tokens, pages)
        self._every_row = torch.arange(limits.tokens + 1, dtype=torch.int32, device=device)
        self.length = 0  # of the part that the last step uses

    def fill(self, shape: Shape, chunks: list[Chunk]) -> None:
        """Rows and sequences beyond the chunks' become padding.

        The step must then run, since its page table entries count as sent.
        """
        first_entries, entry_start, entries = _take_unsent_entries(chunks)
        layout = self._layout_of(shape)
        host = np.zeros(layout.entries_start + len(entries), dtype=np.int32)
        sections = layout.split(host)
        sections.first_entries[: len(first_entries)] = first_entries
        _fill(sections.entry_start, entry_start, padding=len(entries))
        sections.entries[:] = entries

        token_ids = array("i")
        starts = []
        for sequence, start, stop, *_ in chunks:
            if stop > len(sequence.token_ids):  # the last step's sample, or drafts
                starts.append(FROM_DEVICE)
                token_ids.extend([0] * (stop - start))
            else:
                starts.append(start)
                token_ids.extend(sequence.token_ids[start:stop])
        count = len(chunks)
        sections.token_ids[: len(token_ids)] = token_ids
        sections.starts[:count] = starts
        _fill(sections.slots, [chunk.sequence.slot for chunk in chunks], padding=PADDING)
        queries = [chunk.stop - chunk.start for chunk in chunks]
        ends = list(accumulate(queries))
        if shape.query_len == MIXED:
            _fill(sections.query_start[1:], ends, padding=shape.tokens)
        else:
            sections.query_start[:] = np.arange(0, shape.tokens + 1, shape.query_len)
        self._fill_sampled_rows(SampledRows(*sections.sampled), chunks, ends)

        if self._limits.draft_lengths:
            sections.following[:] = -1
            for chunk, end in zip(chunks, ends, strict=True):
                if chunk.stop < len(chunk.sequence.token_ids):
                    sections.following[end - 1] = chunk.sequence.token_ids[chunk.stop]
        if self._lora:
            adapters = np.repeat([chunk.sequence.adapter_slot for chunk in chunks], queries)
            _fill(sections.adapters, adapters, padding=-1)
        if self._has_states:
            sources, targets = sections.states
            tables = [chunk.sequence.state for chunk in chunks if chunk.sequence.state]
            _fill(sources, [table.source for table in tables], padding=NULL_STATE)
            _fill(targets, [table.target for table in tables], padding=NULL_STATE)
        self.length = self._sections_start + len(host)
        target = self._buffer[self._sections_start : self.length]
        target.copy_(_staged(host, target.device), non_blocking=True)

    def first_words(self, length: int) -> Tensor:
        """The first `self.length` are all that another rank needs for the step."""
        return self._buffer[:length]

    def inputs(
        self, shape: Shape, prepare_step: Binding, tables: SlotTables | None = None
    ) -> tuple[TokenIds, Step]:
        """Queues the step's first op. Returns the token ids and the step that the model takes.

        The op updates `tables`, which by default are the buffer's own.
        """
        view = self._view(shape)
        schedule = Schedule._make(getattr(view, name) for name in Schedule._fields)
        prepared = prepare_step.run(schedule, tables or self.tables)
        token_ids, step = self.model_inputs(shape, view.query_start, prepared)
        states = self.states(shape) if self._has_states else None
        if states and shape.phase is Phase.VERIFY:  # no state is written until the accepted rows are known
            states = states._replace(targets=torch.full_like(states.targets, NULL_STATE))
        return token_ids, step._replace(adapters=view.adapters if self._lora else None, states=states)

    def model_inputs(
        self, shape: Shape, query_start: Tensor, inputs: StepInputs, causal: bool = True
    ) -> tuple[TokenIds, Step]:
        """From what `prepare_step` returned. Unless a verify step is `causal`, its rows see each other."""
        lengths = inputs.lengths
        page_start = inputs.page_start
        if shape.phase is Phase.VERIFY:  # each row becomes a sequence of its own
            query_start = self._every_row[: shape.tokens + 1]
            lengths = _repeat_each(lengths, shape.query_len)
            page_start = _repeat_each(page_start, shape.query_len)
            if causal:
                lengths = lengths.minimum(inputs.positions + 1)
        batches = {
            kind: PagedBatch(query_start, lengths, page_start, pages.flatten())
            for kind, pages in zip(self._kinds, self.tables.pages, strict=True)
        }
        cache_slots = dict(zip(self._kinds, inputs.cache_slots, strict=True))
        step = Step(inputs.positions, cache_slots, batches, shape.phase)
        return TokenIds(inputs.token_ids, self._every_row[: shape.tokens]), step

    def states(self, shape: Shape) -> StateBatch:
        view = self._view(shape)
        return StateBatch(view.query_start, *view.states)

    def following_tokens(self, shape: Shape) -> Tensor:
        return self._view(shape).following

    def sampled_rows(self, count: int) -> SampledRows[Tensor]:
        any_shape = Shape.uniform(1)
        return SampledRows(*(column[:count] for column in self._view(any_shape).sampled))

    def _fill_sampled_rows(
        self, sampled: SampledRows[NDArray[np.int32]], chunks: list[Chunk], ends: list[int]
    ) -> None:
        last_rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.samples]
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        sampled.rows[: len(last_rows)] = last_rows
        if chunks and chunks[0].num_draft_tokens:
            sampled.accept_limits[: len(chunks)] = [chunk.accept_limit for chunk in chunks]
        _fill(sampled.slots, [sequence.slot for sequence in sequences], padding=self._limits.spare_slot)
        _fill(sampled.tops, [top_for_op(sequence.params.logprobs) for sequence in sequences], padding=NO_TOP)

    def _view(self, shape: Shape) -> _Sections[Tensor]:
        return self._layout_of(shape).split(self._buffer[self._sections_start :])

    def _layout_of(self, shape: Shape) -> _Layout:
        return _layout(shape, self._limits, len(self._kinds), self._lora, self._has_states)


def _take_unsent_entries(chunks: list[Chunk]) -> tuple[list[int], list[int], "array[int]"]:
    """A `Schedule`'s `first_entries`, `entry_start` and `entries`."""
    first_entries = []
    entry_start = []
    entries = array("i")
    for chunk in chunks:
        for table in chunk.sequence.tables:
            first_entries.append(table.sent)
            entry_start.append(len(entries))
            if table.sent < len(table.pages):
                entries.extend(table.pages[table.sent :])
                table.sent = len(table.pages)
    return first_entries, entry_start, entries


def _repeat_each(values: Tensor, times: int) -> Tensor:
    return values[:, None].expand(-1, times).contiguous().flatten()


def _fill(section: NDArray[np.int32], values: list[int] | NDArray[Any], padding: int) -> None:
    section[: len(values)] = values
    section[len(values) :] = padding
