"""The part of a weight that one rank holds, and the scales that go with it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.kernels.common.fp8 import Block


class Shard(NamedTuple):
    """Some adjacent rows and columns of an [n, k] weight."""

    n: int
    k: int
    rows: range
    columns: range

    @staticmethod
    def of(n: int, k: int, rows: range | None = None, columns: range | None = None) -> "Shard":
        return Shard(n, k, range(n) if rows is None else rows, range(k) if columns is None else columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def cut(self, whole: Tensor) -> Tensor:
        """A view, so that of a mapped file nothing else is read."""
        return whole[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    def finer(self, block: Block) -> Block:
        """The block size of its own grid. It is the same for all of a weight's equal shares."""
        return _finer(self.n, self.rows, block[0]), _finer(self.k, self.columns, block[1])

    def scales(self, grid: Tensor, block: Block, fine: Block | None = None) -> Tensor:
        """Its own grid, out of the whole weight's. Scales are repeated, and no value changes."""
        rows, columns = (
            torch.arange(span.start, span.stop, step, device=grid.device) // size
            for span, step, size in zip(
                (self.rows, self.columns), fine or self.finer(block), block, strict=True
            )
        )
        return grid[rows[:, None], columns]

    def widened(self, block: Block) -> tuple["Shard", "Shard"]:
        """The whole blocks that it touches, and itself as an area of those."""
        rows, columns = (
            range(span.start - span.start % size, min(span.stop + -span.stop % size, whole))
            for span, size, whole in zip((self.rows, self.columns), block, (self.n, self.k), strict=True)
        )
        inside = (
            range(span.start - outer.start, span.stop - outer.start)
            for span, outer in ((self.rows, rows), (self.columns, columns))
        )
        return self._replace(rows=rows, columns=columns), Shard(len(rows), len(columns), *inside)


def _finer(whole: int, span: range, size: int) -> int:
    if len(span) == whole:
        return size
    return len(span) if size >= whole else math.gcd(size, span.start, len(span))
