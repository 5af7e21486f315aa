"""Everything that varies from step to step, in one fixed device buffer that one copy fills."""

from array import array
from bisect import bisect_left
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eightfold.engine.sequence import Chunk
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.op import bucket_of
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.layers.attention import Step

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
        # The one sequence extra owns the padding rows.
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
    token_ids: Column  # those that the host knows
    token_source: Column  # where in the buffer each row's id is: in token_ids, or among the last samples
    positions: Column
    slots: Column
    adapters: Column  # empty without LoRA
    query_start: Column
    lengths: Column
    page_start: Column
    sampled_rows: Column
    pages: Column  # last, so that only the part in use is copied


def _aligned(count: int) -> int:
    return cdiv(count, 4) * 4  # Triton compiles another binary for a pointer that is not on 16 bytes


def _offsets(shape: Shape, lora: bool) -> list[int]:
    sizes = [shape.tokens] * 4 + [shape.tokens * lora] + [shape.sequences + 1] * 4
    return [0, *accumulate(map(_aligned, sizes))]


def _split(buffer: Any, shape: Shape, lora: bool) -> _Sections[Any]:
    tokens, sequences = shape.tokens, shape.sequences
    sizes = [tokens] * 4 + [tokens * lora, sequences + 1] + [sequences] * 3 + [len(buffer)]
    return _Sections(
        *(buffer[start : start + size] for start, size in zip(_offsets(shape, lora), sizes, strict=True))
    )


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies to the device without waiting for the steps that are queued there."""
    return _staged(values, device).to(device, non_blocking=True)


def _staged(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


class StepBuffer:
    """The buffer starts with the last step's sampled tokens, so a step can use them before the host has."""

    def __init__(
        self, max_sequences: int, token_budget: int, context: int, device: torch.device, lora: bool = False
    ) -> None:
        self._first, self._lora = _aligned(max_sequences), lora
        sections = _offsets(Shape(token_budget, max_sequences + 1, False), lora)[-1]
        size = self._first + sections + max_sequences * cdiv(context, PAGE_SIZE)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        self.length = 0  # of the part that the last step uses

    def fill(self, shape: Shape, chunks: list[Chunk]) -> None:
        """Rows and sequences beyond the chunks' become padding."""
        ids, pages = array("i"), array("i")
        page_start, awaited = [], {}
        for sequence, start, stop, *_ in chunks:
            ids.extend(sequence.token_ids[start:stop])
            if stop > len(sequence.token_ids):
                awaited[len(ids)] = sequence.pending_row
                ids.append(0)
            page_start.append(len(pages))
            pages.extend(sequence.pages)

        host = np.zeros(_offsets(shape, self._lora)[-1] + len(pages), dtype=np.int32)
        into = _split(host, shape, self._lora)
        tokens, count = len(ids), len(chunks)
        into.token_ids[:tokens], into.pages[:], into.page_start[:count] = ids, pages, page_start
        into.token_source[:] = self._first + np.arange(shape.tokens)
        into.token_source[list(awaited)] = list(awaited.values())

        into.lengths[:count] = [chunk.stop for chunk in chunks]
        queries = np.array([chunk.stop - chunk.start for chunk in chunks], dtype=np.int32)
        ends = queries.cumsum()
        into.query_start[1:] = np.arange(1, shape.sequences + 1) if shape.decode_only else shape.tokens
        into.query_start[1 : count + 1] = ends
        sampled = ends[[index for index, chunk in enumerate(chunks) if chunk.samples]] - 1
        into.sampled_rows[: len(sampled)] = sampled

        positions = np.arange(tokens) + np.repeat(into.lengths[:count] - ends, queries)
        listed = np.repeat(into.page_start[:count], queries) + positions // PAGE_SIZE
        into.positions[:tokens] = positions
        into.slots[:tokens] = into.pages[listed] * PAGE_SIZE + positions % PAGE_SIZE
        into.slots[tokens:] = -1
        if self._lora:
            into.adapters[:tokens] = np.repeat([chunk.sequence.adapter_slot for chunk in chunks], queries)
            into.adapters[tokens:] = -1
        self.length = self._first + len(host)
        target = self._buffer[self._first : self.length]
        target.copy_(_staged(host, target.device), non_blocking=True)

    def head(self, length: int) -> Tensor:
        return self._buffer[:length]

    def inputs(self, shape: Shape) -> tuple[TokenIds, Step]:
        """The token ids and the step that the model takes."""
        view = self._view(shape)
        batch = PagedBatch(view.query_start, view.lengths, view.page_start, view.pages)
        adapters = view.adapters if self._lora else None
        step = Step(view.positions, view.slots, batch, shape.decode_only, bucket_of(shape.tokens), adapters)
        return TokenIds(self._buffer, view.token_source), step

    def sampled_rows(self, shape: Shape, count: int) -> Tensor:
        return self._view(shape).sampled_rows[:count]

    def keep_samples(self, tokens: Tensor) -> Tensor:
        """Returns them with 0 for -1, as a failed sequence may be in the next step already."""
        return torch.clamp(tokens, min=0, out=self._buffer[: len(tokens)])

    def _view(self, shape: Shape) -> _Sections[Tensor]:
        return _split(self._buffer[self._first :], shape, self._lora)
