"""The part of a weight that one rank holds, and the scales that go with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.kernels.common.fp8 import ScaleBlock, cdiv


class Shard(NamedTuple):
    """A contiguous range of the rows and columns of an [n, k] weight."""

    n: int
    k: int
    rows: range
    columns: range

    @staticmethod
    def of(n: int, k: int, rows: range | None = None, columns: range | None = None) -> "Shard":
        """`rows` and `columns` default to all of them."""
        if rows is None:
            rows = range(n)
        if columns is None:
            columns = range(k)
        return Shard(n, k, rows, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def cut(self, whole: Tensor) -> Tensor:
        """This shard of `whole` as a view, so the rest of a memory-mapped file is never read."""
        return whole[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def scale_block(self, block: ScaleBlock) -> ScaleBlock:
        """The block size of this shard's scale grid, given that of the whole weight.

        It is smaller where the shard cuts through blocks. All equal shards of a weight get the same size.
        """
        return _aligned_size(self.n, self.rows, block[0]), _aligned_size(self.k, self.columns, block[1])

    def scales(self, grid: Tensor, block: ScaleBlock, shard_block: ScaleBlock | None = None) -> Tensor:
        """This shard's scale grid, taken from the whole weight's. Scales may repeat, but never change."""
        height, width = shard_block or self.scale_block(block)
        rows = torch.arange(self.rows.start, self.rows.stop, height, device=grid.device) // block[0]
        columns = torch.arange(self.columns.start, self.columns.stop, width, device=grid.device) // block[1]
        return grid[rows[:, None], columns]

    def widened(self, block: ScaleBlock) -> tuple["Shard", "Shard"]:
        """This shard extended to whole scale blocks, and this shard's position within the extended one."""
        rows = _round_outward(self.rows, block[0], self.n)
        columns = _round_outward(self.columns, block[1], self.k)
        inner_rows = range(self.rows.start - rows.start, self.rows.stop - rows.start)
        inner_columns = range(self.columns.start - columns.start, self.columns.stop - columns.start)
        outer = Shard(self.n, self.k, rows, columns)
        inner = Shard(len(rows), len(columns), inner_rows, inner_columns)
        return outer, inner


class ExpertsShard(NamedTuple):
    """The part of an MoE layer's experts that one rank holds."""

    total: int  # the layer's number of experts
    hidden: int
    width: int  # of one whole expert
    experts: range
    channels: range  # of each expert's width

    @property
    def gate(self) -> Shard:
        """Of one expert's gate projection, and likewise of its up projection."""
        return Shard.of(self.width, self.hidden, rows=self.channels)

    @property
    def down(self) -> Shard:
        return Shard.of(self.hidden, self.width, columns=self.channels)


def _round_outward(span: range, size: int, whole: int) -> range:
    start = span.start // size * size
    stop = cdiv(span.stop, size) * size
    return range(start, min(stop, whole))


def _aligned_size(whole: int, span: range, size: int) -> int:
    """The block size along one axis with which no block of `span` straddles two blocks of `size`."""
    if len(span) == whole:
        return size
    if size >= whole:
        return len(span)
    return math.gcd(size, span.start, len(span))
