"""Weight formats as data, and the object that holds a linear weight in any of them.

Element (r, c) of a quantized weight means

    (value of its code - zero point) * scale * global_scale[r]

where the scale and the zero point are those of block (r // block[0], c // block[1]).
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw
from eightfold.kernels.common.fp8 import FP8, FP8_MAX, ScaleBlock, cdiv, dequantize, grid_shape
from eightfold.kernels.gemm.four_bit.codes import E2M1, INT4, UINT4, Table, table_on, unpack

E8M0 = torch.uint8  # a scale of 2 ** (byte - 127); PyTorch's own type for it lacks most operations

_FP8_SPREAD = 120  # the standard deviation of random e4m3 codes
_TYPICAL_E4M3_SCALE = 64


@dataclass(frozen=True)
class WeightFormat:
    """The default is an unquantized weight. One with a `block` and no `table` has e4m3 codes."""

    block: ScaleBlock | None = None  # for 4-bit codes, one row by a group of columns that divides K
    table: Table | None = None  # the values of 4-bit codes
    scale_dtype: torch.dtype = torch.float32  # 4-bit weights may also have 16-bit, e4m3 or E8M0 scales
    zero_points: bool = False
    global_scale: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.block is not None and self.table is None

    @property
    def is_integer(self) -> bool:
        return self.table in (INT4, UINT4)

    @property
    def group(self) -> int:
        """How many columns share a scale."""
        assert self.block is not None
        return self.block[1]

    def size(self, n: int, k: int, dtype: torch.dtype) -> int:
        """The bytes of an [n, k] weight in a model of `dtype`."""
        if self.block is None:
            return n * k * dtype.itemsize
        row_bytes = cdiv(k, 2) if self.table else k
        if self.global_scale:
            row_bytes += torch.float32.itemsize
        block_bytes = self.scale_dtype.itemsize + int(self.zero_points)
        return n * row_bytes + block_bytes * math.prod(grid_shape(n, k, self.block))

    def describe(self, n: int, k: int) -> str:
        if self.block is None:
            return "unquantized"
        if self.table:
            names = {INT4: "INT4", UINT4: "INT4 with zero points", E2M1: "FP4"}
            return f"{names.get(self.table, '4-bit')} in groups of {self.group}"
        height, width = self.block
        if width >= k and height == 1:
            return "FP8 per row"
        if width >= k and height >= n:
            return "FP8 per tensor"
        return f"FP8 {height}x{width}"

    def draw(self, n: int, k: int, dtype: torch.dtype, draw: Draw, matrices: int = 1) -> "Weight":
        """Random [n, k] weights, one below another, sized so that outputs are about as large as inputs."""
        rows = matrices * n
        if self.block is None:
            return Weight(self, draw.normal(rows, k).mul_(k**-0.5).to(dtype))
        grid_rows, grid_columns = grid_shape(n, k, self.block)
        grid = matrices * grid_rows, grid_columns
        if self.is_fp8:
            codes = draw.normal(rows, k).mul_(_FP8_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
            return Weight(self, codes, draw.uniform(0.3, 1.9, *grid) * (k**-0.5 / _FP8_SPREAD))
        codes = draw.uniform(0, 255.9, rows, cdiv(k, 2)).to(torch.uint8)
        scale = self.scales_near(draw.uniform(0.35, 1.45, *grid), k)
        zero_points = draw.uniform(0, 15.9, *grid).to(torch.uint8) if self.zero_points else None
        global_scale = None
        if self.global_scale:
            global_scale = draw.uniform(0.7, 1.3, rows, 1) * self.typical_global_scale(k)
        return Weight(self, codes, scale, zero_points, global_scale)

    def scales_near(self, factors: Tensor, k: int) -> Tensor:
        """Scales that spread random 4-bit codes by `factors / sqrt(k)`, with `typical_global_scale`."""
        if self.global_scale:
            return (factors * _TYPICAL_E4M3_SCALE).to(self.scale_dtype)
        scales = factors * self._typical_scale(k)
        if self.scale_dtype == E8M0:
            scales = scales.log2().round() + 127
        return scales.to(self.scale_dtype)

    def typical_global_scale(self, k: int) -> float:
        return self._typical_scale(k) / _TYPICAL_E4M3_SCALE

    def _typical_scale(self, k: int) -> float:
        assert self.table is not None
        return 1 / (math.sqrt(k) * statistics.pstdev(self.table))


UNQUANTIZED = WeightFormat()


class Weight(NamedTuple):
    """The one layout that every kernel reads. For experts, each tensor has a leading axis."""

    format: WeightFormat
    values: Tensor  # [N, K] in e4m3 or the model's dtype, or uint8 [N, K / 2] with the high nibble first
    scale: Tensor | None = None  # one for each block
    zero_points: Tensor | None = None  # uint8, one for each block
    global_scale: Tensor | None = None  # float32 [N, 1], since stacked modules each have their own

    @staticmethod
    def from_arguments(weight: "Tensor | Weight", scale: Tensor | None, block: ScaleBlock | None) -> "Weight":
        """The inverse of `arguments`."""
        return weight if isinstance(weight, Weight) else Weight(WeightFormat(block), weight, scale)

    @property
    def arguments(self) -> "tuple[Tensor | Weight, Tensor | None, ScaleBlock | None]":
        """A GEMM op's `weight`, `scale` and `block`. A 4-bit weight has more to it, and goes whole."""
        if self.format.table:
            return self, None, None
        return self.values, self.scale, self.format.block

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        values, *others = (None if tensor is None else function(tensor) for tensor in self[1:])
        assert values is not None
        return Weight(self.format, values, *others)

    def by_expert(self, experts: int) -> "Weight":
        """Splits stacked rows into a leading axis."""
        return self.map(lambda tensor: tensor.unflatten(0, (experts, -1)))

    def expert(self, index: int) -> "Weight":
        return self.map(lambda tensor: tensor[index])

    def rows(self, rows: slice) -> "Weight":
        """Some rows of the weight, mostly as views. Each row gets scales of its own."""
        block = self.format.block
        if block is None or block[0] == 1:
            return self.map(lambda tensor: tensor[rows])
        assert self.scale is not None
        blocks = torch.arange(len(self.values), device=self.scale.device)[rows] // block[0]
        return Weight(replace(self.format, block=(1, block[1])), self.values[rows], self.scale[blocks])

    def decode(self) -> Tensor:
        """The float32 [N, K] that the weight stands for."""
        block = self.format.block
        if self.scale is None or block is None:
            return self.values.float()
        if self.format.table is None:
            return dequantize(self.values, self.scale, block)
        groups = self.scale.shape[1]
        codes = unpack(self.values)[:, : groups * block[1]].unflatten(1, (groups, block[1]))
        values = table_on(self.format.table, codes.device)[codes.int()]
        if self.zero_points is not None:
            values -= self.zero_points[..., None]
        scale = scales_as_float(self.scale)
        if self.global_scale is not None:
            scale = scale * self.global_scale
        return values.mul_(scale[..., None]).flatten(1)


def scales_as_float(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == E8M0 else scale).float()
