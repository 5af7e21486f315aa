"""The sizes to which steps are padded, so that a CUDA graph for each size can serve them all."""

from bisect import bisect_left
from typing import NamedTuple

from eightfold.engine.runner.limits import Limits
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
    """What follows the forward pass: the LM head, and then sampling."""

    sequences: int  # that sample, padding included
    query_len: int  # the rows that each samples
    argmax: bool  # every sequence is plain greedy
    logprobs: bool


class Shapes:
    """Its lists of shapes have the largest first."""

    def __init__(self, limits: Limits) -> None:
        self._max_sequences = limits.sequences
        self.decode_sizes = _sizes_up_to(_DECODE_SIZES, limits.sequences)
        self._mixed_sizes = _sizes_up_to(_MIXED_SIZES, limits.tokens)
        verifying = [
            Shape.uniform(size, 1 + length) for size in self.decode_sizes for length in limits.draft_lengths
        ]
        self.verifying = sorted(
            (each for each in verifying if each.tokens <= limits.verify_tokens), reverse=True
        )
        uniform = sorted([*map(Shape.uniform, self.decode_sizes), *self.verifying], reverse=True)
        self.all = sorted([*uniform, *map(self._mixed, self._mixed_sizes)], reverse=True)
        self.heads = [
            HeadShape(shape.sequences, shape.query_len, argmax, logprobs)
            for shape in uniform
            for argmax in (False, True)
            for logprobs in (True, False)
        ]

    @property
    def largest_verified_batches(self) -> dict[int, int]:
        """By the number of draft tokens."""
        return {shape.query_len - 1: shape.sequences for shape in reversed(self.verifying)}

    def pad(self, shape: Shape) -> Shape:
        if shape.query_len == MIXED:
            return self._mixed(_round_up(shape.tokens, self._mixed_sizes))
        return Shape.uniform(self.pad_batch(shape.sequences), shape.query_len)

    def pad_batch(self, sequences: int) -> int:
        return _round_up(sequences, self.decode_sizes)

    def _mixed(self, tokens: int) -> Shape:
        """It has one extra sequence, which owns the padding rows."""
        return Shape(tokens, min(tokens, self._max_sequences) + 1, MIXED)


def exact_shape(chunks: list[Chunk]) -> Shape:
    tokens = sum(chunk.stop - chunk.start for chunk in chunks)
    query_len = 1 + chunks[0].num_draft_tokens  # if one chunk has drafts, all have as many
    is_uniform = tokens == query_len * len(chunks) and all(chunk.samples for chunk in chunks)
    return Shape(tokens, len(chunks), query_len if is_uniform else MIXED)


def _sizes_up_to(small_sizes: tuple[int, ...], limit: int) -> list[int]:
    sizes = list(small_sizes)
    while sizes[-1] < limit:
        doubling = next_power_of_two(sizes[-1] + 1) // 2
        sizes.append(sizes[-1] + max(doubling // _SIZES_PER_DOUBLING, _TILE_ROWS))
    return sorted({min(size, limit) for size in sizes})


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
