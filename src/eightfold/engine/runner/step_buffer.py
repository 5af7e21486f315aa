"""Everything that varies from step to step, in one fixed device buffer that one copy fills."""

from array import array
from bisect import bisect_left
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eightfold.engine.runner.limits import Limits
from eightfold.engine.sequence import NULL_STATE, Chunk
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.delta_net.state import StateBatch
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.layers.cache_kind import STATE, CacheKind
from eightfold.layers.step import Step

LARGEST_GRAPH = 512
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, LARGEST_GRAPH + 1, 32))
_MIXED_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, LARGEST_GRAPH)


class Shape(NamedTuple):
    """A step's size, padding included. Steps of one shape can share a CUDA graph."""

    tokens: int
    sequences: int
    decode_only: bool


class Shapes:
    """The shapes to which small steps are padded."""

    def __init__(self, max_sequences: int, token_budget: int) -> None:
        self._decode = [Shape(size, size, True) for size in _sizes_up_to(_DECODE_SIZES, max_sequences)]
        # A mixed step has one extra sequence, which owns the padding rows.
        self._mixed = [
            Shape(size, min(size, max_sequences) + 1, False)
            for size in _sizes_up_to(_MIXED_SIZES, token_budget)
        ]
        self.all = sorted(self._decode + self._mixed, reverse=True)

    def pad(self, shape: Shape) -> Shape:
        shapes = self._decode if shape.decode_only else self._mixed
        index = bisect_left(shapes, shape.tokens, key=lambda padded: padded.tokens)
        return shapes[index] if index < len(shapes) else shape


def _sizes_up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


def exact_shape(chunks: list[Chunk]) -> Shape:
    tokens = sum(chunk.stop - chunk.start for chunk in chunks)
    return Shape(tokens, len(chunks), tokens == len(chunks))


Column = TypeVar("Column")


class _Sections(NamedTuple, Generic[Column]):
    """The parts of the buffer, in order. A list has a part for each cache group of tokens."""

    # An entry for each token:
    token_ids: Column  # 0 where only the device knows the id yet
    token_source: Column  # where in the buffer the id is: in token_ids, or among the last step's samples
    positions: Column
    slots: list[Column]  # where in the KV cache the token is written; -1 for padding
    adapters: Column  # its LoRA slot. Empty without LoRA
    # An entry for each sequence:
    query_start: Column  # and one more entry, for the end of the last sequence
    lengths: Column
    page_start: list[Column]
    sampled_rows: Column
    states: list[Column]  # its source and its target. Neither without recurrent layers
    # Every sequence's page tables. They come last, so that only the part in use is copied.
    pages: Column


def aligned(count: int) -> int:
    return cdiv(count, 4) * 4  # Triton compiles another binary for a pointer that is not 16-byte aligned


class _Layout:
    """Where the sections lie for one shape."""

    def __init__(self, shape: Shape, groups: int, lora: bool, states: bool) -> None:
        self.pages_start = 0
        tokens = shape.tokens
        sequences = shape.sequences
        self._slices = _Sections(
            token_ids=self._take(tokens),
            token_source=self._take(tokens),
            positions=self._take(tokens),
            slots=[self._take(tokens) for _ in range(groups)],
            adapters=self._take(tokens if lora else 0),
            query_start=self._take(sequences + 1),
            lengths=self._take(sequences, spare=1),
            page_start=[self._take(sequences, spare=1) for _ in range(groups)],
            sampled_rows=self._take(sequences, spare=1),
            states=[self._take(sequences) for _ in range(2 if states else 0)],
            pages=slice(self.pages_start, None),
        )

    def split(self, buffer: Any) -> _Sections[Any]:
        """Views of a NumPy array or of a tensor."""
        return _Sections._make(
            [buffer[part] for part in where] if isinstance(where, list) else buffer[where]
            for where in self._slices
        )

    def _take(self, size: int, spare: int = 0) -> slice:
        start = self.pages_start
        self.pages_start += aligned(size + spare)
        return slice(start, start + size)


_layout = lru_cache(maxsize=256)(_Layout)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies to the device without waiting for the steps that are queued there."""
    return _staged(values, device).to(device, non_blocking=True)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class StepBuffer:
    """The last step's samples come before the sections, so a step can use them before the host reads them."""

    def __init__(
        self, limits: Limits, kinds: list[CacheKind], device: torch.device, lora: bool = False
    ) -> None:
        self._sections_start = aligned(limits.sequences)
        self._kinds = [kind for kind in kinds if kind != STATE]
        self._has_states = STATE in kinds
        self._lora = lora
        largest = self._layout_of(Shape(limits.tokens, limits.sequences + 1, False))
        tables_size = len(self._kinds) * limits.sequences * cdiv(limits.context, PAGE_SIZE)
        size = self._sections_start + largest.pages_start + tables_size
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self.length = 0  # of the part that the last step uses

    def fill(self, shape: Shape, chunks: list[Chunk]) -> None:
        """Rows and sequences beyond the chunks' become padding."""
        ids = array("i")
        pending = {}  # for each row whose token the host has not read, its index among the last samples
        for sequence, start, stop, *_ in chunks:
            ids.extend(sequence.token_ids[start:stop])
            if stop > len(sequence.token_ids):
                pending[len(ids)] = sequence.pending_row
                ids.append(0)
        pages = array("i")
        page_starts: list[list[int]] = [[] for _ in self._kinds]
        for group, starts in enumerate(page_starts):
            for chunk in chunks:
                starts.append(len(pages))
                pages.extend(chunk.sequence.tables[group].pages)

        layout = self._layout_of(shape)
        host = np.zeros(layout.pages_start + len(pages), dtype=np.int32)
        sections = layout.split(host)
        tokens = len(ids)
        count = len(chunks)
        sections.token_ids[:tokens] = ids
        sections.pages[:] = pages
        sections.token_source[:] = self._sections_start + np.arange(shape.tokens)
        sections.token_source[list(pending)] = list(pending.values())

        sections.lengths[:count] = [chunk.stop for chunk in chunks]
        queries = np.array([chunk.stop - chunk.start for chunk in chunks], dtype=np.int32)
        ends = queries.cumsum()
        sections.query_start[1:] = np.arange(1, shape.sequences + 1) if shape.decode_only else shape.tokens
        sections.query_start[1 : count + 1] = ends
        sampled = ends[[index for index, chunk in enumerate(chunks) if chunk.samples]] - 1
        sections.sampled_rows[: len(sampled)] = sampled

        positions = np.arange(tokens) + np.repeat(sections.lengths[:count] - ends, queries)
        sections.positions[:tokens] = positions
        for starts, page_start, slots in zip(page_starts, sections.page_start, sections.slots, strict=True):
            page_start[:count] = starts
            page_indices = np.repeat(page_start[:count], queries) + positions // PAGE_SIZE
            slots[:tokens] = sections.pages[page_indices] * PAGE_SIZE + positions % PAGE_SIZE
            slots[tokens:] = -1
        if self._lora:
            sections.adapters[:tokens] = np.repeat([chunk.sequence.adapter_slot for chunk in chunks], queries)
            sections.adapters[tokens:] = -1
        if self._has_states:
            sources, targets = sections.states
            tables = [chunk.sequence.state for chunk in chunks if chunk.sequence.state]
            sources[:count] = [table.source for table in tables]
            targets[:count] = [table.target for table in tables]
            sources[count:] = targets[count:] = NULL_STATE
        self.length = self._sections_start + len(host)
        target = self._buffer[self._sections_start : self.length]
        target.copy_(_staged(host, target.device), non_blocking=True)

    def head(self, length: int) -> Tensor:
        return self._buffer[:length]

    def inputs(self, shape: Shape) -> tuple[TokenIds, Step]:
        """The token ids and the step that the model takes."""
        view = self._view(shape)
        slots = dict(zip(self._kinds, view.slots, strict=True))
        batches = {
            kind: PagedBatch(view.query_start, view.lengths, page_start, view.pages)
            for kind, page_start in zip(self._kinds, view.page_start, strict=True)
        }
        adapters = view.adapters if self._lora else None
        states = StateBatch(view.query_start, *view.states) if self._has_states else None
        step = Step(view.positions, slots, batches, shape.decode_only, adapters, states)
        return TokenIds(self._buffer, view.token_source), step

    def sampled_rows(self, shape: Shape, count: int) -> Tensor:
        return self._view(shape).sampled_rows[:count]

    def keep_samples(self, tokens: Tensor) -> Tensor:
        """Stores and returns the tokens, with 0 for -1: a failed sequence may still be in the next step."""
        return torch.clamp(tokens, min=0, out=self._buffer[: len(tokens)])

    def _view(self, shape: Shape) -> _Sections[Tensor]:
        return self._layout_of(shape).split(self._buffer[self._sections_start :])

    def _layout_of(self, shape: Shape) -> _Layout:
        return _layout(shape, len(self._kinds), self._lora, self._has_states)
