"""The layout in which layers hold a linear weight, and how several weights are concatenated."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.kernels.common.fp8 import FP8, GROUP, ScaleBlock, cdiv, grid_shape, quantize
from eightfold.kernels.gemm.four_bit.coding import Coding, Table

_ROWS_QUANTIZED_AT_ONCE = 16 * GROUP


class Weight(NamedTuple):
    values: Tensor  # [N, K]: e4m3, or the model's dtype; or uint8 [N, K / 2] of 4-bit codes
    scale: Tensor | None  # the float32 grid of a quantized weight


class LazyWeight(NamedTuple):
    """A weight whose shape and format are known, but whose bytes have not been read yet."""

    n: int
    k: int
    block: ScaleBlock | None  # None if it is not quantized
    read: Callable[[], Weight]
    weight_only: bool = False  # the checkpoint asks that activations stay unquantized
    table: Table | None = None  # the values of the 16 codes, for a 4-bit weight

    @property
    def coding(self) -> ScaleBlock | Coding | None:
        """What a kernel needs besides the tensors: an FP8 block size, a 4-bit coding, or None."""
        if self.table and self.block:
            return Coding(self.table, self.block[1])
        return self.block

    def size(self, dtype: torch.dtype) -> int:
        if self.block is None:
            return self.n * self.k * dtype.itemsize
        row_bytes = cdiv(self.k, 2) if self.table else self.k
        scale_bytes = 4 * math.prod(grid_shape(self.n, self.k, self.block))
        return self.n * row_bytes + scale_bytes


def in_fp8(weight: LazyWeight) -> LazyWeight:
    """A block-scaled copy of an unquantized weight, which may be too large to hold in float32."""
    block = min(GROUP, weight.n), min(GROUP, weight.k)

    def read() -> Weight:
        values = weight.read().values
        codes = torch.empty_like(values, dtype=FP8)
        grids = []
        for top in range(0, weight.n, _ROWS_QUANTIZED_AT_ONCE):
            band = slice(top, top + _ROWS_QUANTIZED_AT_ONCE)
            codes[band], grid = quantize(values[band], block)
            grids.append(grid)
        return Weight(codes, torch.cat(grids))

    return weight._replace(block=block, read=read)


def alike(parts: list[LazyWeight]) -> bool:
    """Whether all the weights have the same format, so that they can be fused."""
    return len({(part.block is None, part.table) for part in parts}) == 1


def fuse(parts: list[LazyWeight]) -> LazyWeight:
    """Stacks weights that are `alike` along N.

    Where their scale blocks do not line up, the grid gets finer and scales are repeated. No value changes.
    """
    if len(parts) == 1:
        return parts[0]
    n = sum(part.n for part in parts)
    k = parts[0].k
    block = _common_block(parts)

    def read() -> Weight:
        # A layer's experts take gigabytes, so the parts are read and copied one at a time.
        fused = None
        grids = []
        row = 0
        for part in parts:
            values, scale = part.read()
            if fused is None:
                fused = values.new_empty((n, values.shape[1]))
            fused[row : row + part.n] = values
            row += part.n
            if scale is not None and part.block and block:
                if part.block != block:
                    scale = Shard.of(part.n, part.k).scales(scale, part.block, block)
                grids.append(scale)
        assert fused is not None
        return Weight(fused, torch.cat(grids) if grids else None)

    weight_only = any(part.weight_only for part in parts)
    return LazyWeight(n, k, block, read, weight_only, parts[0].table)


def _common_block(parts: list[LazyWeight]) -> ScaleBlock | None:
    """The largest scale block that straddles neither two parts nor two blocks of one part."""
    k = parts[0].k
    heights = [part.n for part in parts[:-1]]
    widths = []
    for part in parts:
        if part.block is None:
            return None
        height, width = part.block
        if height < part.n:
            heights.append(height)
        if width < k:
            widths.append(width)
    return math.gcd(*heights), math.gcd(*widths) or k
