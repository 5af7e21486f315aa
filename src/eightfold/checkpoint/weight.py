"""The one form in which layers hold a linear weight, and how several are fused into one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.kernels.common.fp8 import Block, cdiv, grid_shape
from eightfold.kernels.gemm.four_bit.coding import Coding, Table


class Weight(NamedTuple):
    values: Tensor  # [N, K]: e4m3, or the model's dtype; or uint8 [N, K / 2] of 4-bit codes
    scale: Tensor | None  # the float32 grid of a quantized weight


class LazyWeight(NamedTuple):
    """A weight whose form is known and whose bytes are not yet read."""

    n: int
    k: int
    block: Block | None  # None if it is not quantized
    read: Callable[[], Weight]
    weight_only: bool = False  # the checkpoint asks that activations stay unquantized
    table: Table | None = None  # of a 4-bit weight

    @property
    def coding(self) -> Block | Coding | None:
        """What a kernel needs to know beside the tensors."""
        return Coding(self.table, self.block[1]) if self.table and self.block else self.block

    def size(self, dtype: torch.dtype) -> int:
        if self.block is None:
            return self.n * self.k * dtype.itemsize
        row = cdiv(self.k, 2) if self.table else self.k
        return self.n * row + 4 * math.prod(grid_shape(self.n, self.k, self.block))


def alike(parts: list[LazyWeight]) -> bool:
    """Whether their codes mean the same, so that they can be fused."""
    return len({(part.block is None, part.table) for part in parts}) == 1


def fuse(parts: list[LazyWeight]) -> LazyWeight:
    """Stacks weights that are `alike` along N.

    Where their scale blocks do not line up, the grid gets finer and scales are repeated. No value changes.
    """
    if len(parts) == 1:
        return parts[0]
    n, k = sum(part.n for part in parts), parts[0].k
    blocks = [part.block for part in parts if part.block is not None]
    block = None
    if blocks:
        inner_rows = [rows for (rows, _), part in zip(blocks, parts, strict=True) if rows < part.n]
        height = math.gcd(*inner_rows, *(part.n for part in parts[:-1]))
        block = height, math.gcd(*(columns for _, columns in blocks if columns < k)) or k

    def read() -> Weight:
        # A layer's experts are gigabytes, so the parts are not all held at once.
        fused, grids, first = None, [], 0
        for part in parts:
            values, scale = part.read()
            fused = values.new_empty((n, values.shape[1])) if fused is None else fused
            fused[first : (first := first + part.n)] = values
            if scale is not None and part.block and block:
                grids.append(
                    scale
                    if part.block == block
                    else Shard.of(part.n, part.k).scales(scale, part.block, block)
                )
        assert fused is not None
        return Weight(fused, torch.cat(grids) if grids else None)

    return LazyWeight(n, k, block, read, any(part.weight_only for part in parts), parts[0].table)
