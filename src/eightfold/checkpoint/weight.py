"""The one form in which layers hold a linear weight, and how several are fused into one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.kernels.fp8 import Block, grid_shape


class Weight(NamedTuple):
    values: Tensor  # [N, K]: e4m3, or the model's dtype
    scale: Tensor | None  # the float32 grid of an e4m3 weight


class LazyWeight(NamedTuple):
    """A weight whose form is known and whose bytes are not yet read."""

    n: int
    k: int
    block: Block | None  # None if it is not FP8
    read: Callable[[], Weight]
    weight_only: bool = False  # the checkpoint asks that activations stay unquantized

    def size(self, dtype: torch.dtype) -> int:
        if self.block is None:
            return self.n * self.k * dtype.itemsize
        return self.n * self.k + 4 * math.prod(grid_shape(self.n, self.k, self.block))


def fuse(parts: list[LazyWeight]) -> LazyWeight:
    """Stacks weights along N; either all of them are FP8 or none is.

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
            fused = values.new_empty((n, k)) if fused is None else fused
            fused[first : (first := first + part.n)] = values
            if scale is not None and part.block and block:
                grids.append(_refine(scale, part, part.block, block))
        assert fused is not None
        return Weight(fused, torch.cat(grids) if grids else None)

    return LazyWeight(n, k, block, read, any(part.weight_only for part in parts))


def _refine(scale: Tensor, part: LazyWeight, coarse: Block, fine: Block) -> Tensor:
    if coarse == fine:
        return scale
    rows = torch.arange(0, part.n, fine[0], device=scale.device) // coarse[0]
    columns = torch.arange(0, part.k, fine[1], device=scale.device) // coarse[1]
    return scale[rows[:, None], columns]
