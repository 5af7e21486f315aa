"""The sizes to which steps are padded, so that a CUDA graph for each size can serve them all."""

from bisect import bisect_left
from typing import NamedTuple

from eightfold.engine.sequence import Chunk
from eightfold.kernels.common.fp8 import next_power_of_two
from eightfold.layers.step import Phase

MIXED = 0

_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))
_MIXED_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
# Larger sizes are multiples of a GEMM tile's rows, which are computed whether they are padding or not.
_TILE_ROWS = 128
_SIZES_PER_DOUBLING = 16  # so padding adds at most a sixteenth to a large step


class Shape(NamedTuple):
    """The size of a forward pass, padding included."""

    tokens: int
    sequences: int
    query_len: int  # the rows of every sequence, or MIXED

    @property
    def phase(self) -> Phase:
        if self.query_len == MIXED:
            return Phase.MIXED
        return Phase.DECODE if self.query_len == 1 else Phase.VERIFY

    @staticmethod
    def uniform(sequences: int, query_len: int = 1) -> "Shape":
        return Shape(sequences * query_len, sequences, query_len)


class HeadShape(NamedTuple):
    """What follows the forward pass: the LM head on `rows` rows, padding included, and then sampling."""

    rows: int
    argmax: bool  # every row is plain greedy
    logprobs: bool


class Shapes:
    """`all` and `heads` list the largest first."""

    def __init__(self, max_sequences: int, token_budget: int) -> None:
        self._max_sequences = max_sequences
        self._decode_sizes = _sizes_up_to(_DECODE_SIZES, max_sequences)
        self._mixed_sizes = _sizes_up_to(_MIXED_SIZES, token_budget)
        decode = [Shape.uniform(size) for size in self._decode_sizes]
        self.all = sorted([*decode, *map(self._mixed, self._mixed_sizes)], reverse=True)
        self.heads = [
            HeadShape(rows, argmax, logprobs)
            for rows in reversed(self._decode_sizes)
            for argmax in (False, True)
            for logprobs in (True, False)
        ]

    def pad(self, shape: Shape) -> Shape:
        if shape.query_len == MIXED:
            return self._mixed(_round_up(shape.tokens, self._mixed_sizes))
        return Shape.uniform(self.pad_rows(shape.sequences), shape.query_len)

    def pad_rows(self, rows: int) -> int:
        return _round_up(rows, self._decode_sizes)

    def _mixed(self, tokens: int) -> Shape:
        """It has one extra sequence, which owns the padding rows."""
        return Shape(tokens, min(tokens, self._max_sequences) + 1, MIXED)


def exact_shape(chunks: list[Chunk]) -> Shape:
    tokens = sum(chunk.stop - chunk.start for chunk in chunks)
    return Shape(tokens, len(chunks), 1 if tokens == len(chunks) else MIXED)


def _sizes_up_to(small_sizes: tuple[int, ...], limit: int) -> list[int]:
    sizes = list(small_sizes)
    while sizes[-1] < limit:
        doubling = next_power_of_two(sizes[-1] + 1) // 2
        sizes.append(sizes[-1] + max(doubling // _SIZES_PER_DOUBLING, _TILE_ROWS))
    return sorted({min(size, limit) for size in sizes})


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
