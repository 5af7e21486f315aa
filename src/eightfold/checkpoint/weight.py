"""Weights that are declared but not yet read, and how they are converted and stacked."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.kernels.common.fp8 import FP8, GROUP, ScaleBlock, quantize
from eightfold.kernels.gemm.weight import UNQUANTIZED, Weight, WeightFormat

_ROWS_QUANTIZED_AT_ONCE = 16 * GROUP


class InputOrder(NamedTuple):
    """Which input each of a weight's columns multiplies, where they were sorted at load."""

    columns: Tensor  # int32 [K] on the host, with -1 for padding; for stacked experts, [experts, K]
    width: int  # the number of inputs


class LazyWeight(NamedTuple):
    """A weight whose shape and format are known, but whose bytes have not been read yet."""

    n: int
    k: int
    format: WeightFormat
    read: Callable[[], Weight]
    weight_only: bool = False  # the checkpoint asks that activations stay unquantized
    input_order: InputOrder | None = None

    def size(self, dtype: torch.dtype) -> int:
        return self.format.size(self.n, self.k, dtype)


def unquantized(n: int, k: int, read: Callable[[], Tensor]) -> LazyWeight:
    return LazyWeight(n, k, UNQUANTIZED, lambda: Weight(UNQUANTIZED, read()))


def fp8_shard(
    shard: Shard, block: ScaleBlock, read: Callable[[], tuple[Tensor, Tensor]], weight_only: bool = False
) -> LazyWeight:
    """A shard of a weight with scale blocks of `block`. `read` gives the shard's codes and its own grid."""
    format = WeightFormat(shard.scale_block(block))
    return LazyWeight(*shard.shape, format, lambda: Weight(format, *read()), weight_only)


def in_fp8(weight: LazyWeight) -> LazyWeight:
    """A block-scaled copy of an unquantized weight, which may be too large to hold in float32."""
    block = min(GROUP, weight.n), min(GROUP, weight.k)

    def read() -> tuple[Tensor, Tensor]:
        values = weight.read().values
        codes = torch.empty_like(values, dtype=FP8)
        grids = []
        for top in range(0, weight.n, _ROWS_QUANTIZED_AT_ONCE):
            band = slice(top, top + _ROWS_QUANTIZED_AT_ONCE)
            codes[band], grid = quantize(values[band], block)
            grids.append(grid)
        return codes, torch.cat(grids)

    return fp8_shard(Shard.of(weight.n, weight.k), block, read)


def dequantized(weight: LazyWeight, dtype: torch.dtype) -> LazyWeight:
    """The weight in `dtype`, with its columns in the order of its inputs."""
    if weight.format == UNQUANTIZED:
        return weight
    order = weight.input_order

    def read() -> Tensor:
        values = weight.read().decode().to(dtype)
        if order is None:
            return values
        by_input = order.columns.argsort()[-order.width :]  # padding sorts first
        return values[:, by_input.to(values.device)]

    width = order.width if order else weight.k
    return unquantized(weight.n, width, read)._replace(weight_only=weight.weight_only)


def every_other_row(weight: LazyWeight, first: int) -> LazyWeight:
    """Rows `first`, `first + 2` and so on, of a weight with an even number of rows."""
    block = weight.format.block
    format = replace(weight.format, block=(1, block[1])) if block else weight.format

    def read() -> Weight:
        return weight.read().rows(slice(first, None, 2)).map(Tensor.contiguous)

    return weight._replace(n=weight.n // 2, format=format, read=read)


def alike(parts: list[LazyWeight]) -> bool:
    """Whether `fuse` can stack the weights: they have one width and one format, but for its block size."""

    def kind(part: LazyWeight) -> object:
        return part.k, part.format.block is None, replace(part.format, block=None), part.input_order is None

    return len(set(map(kind, parts))) == 1


def share_input_order(parts: list[LazyWeight]) -> bool:
    """Whether weights that are `alike` can multiply the same x."""
    orders = [part.input_order.columns for part in parts if part.input_order]
    return all(torch.equal(order, orders[0]) for order in orders)


def fuse(parts: list[LazyWeight]) -> LazyWeight:
    """Stacks weights that are `alike` along N. The result has the first one's input order.

    Where their scale blocks do not line up, the grid gets finer and scales are repeated. No value changes.
    """
    if len(parts) == 1:
        return parts[0]
    n = sum(part.n for part in parts)
    format = replace(parts[0].format, block=_common_block(parts))

    def read() -> Weight:
        # A layer's experts take gigabytes, so the parts are read and copied one at a time.
        values = None
        others = []  # each part's scales, zero points and global scale
        row = 0
        for part in parts:
            weight = _with_finer_blocks(part, format)
            if values is None:
                values = weight.values.new_empty((n, weight.values.shape[1]))
            values[row : row + part.n] = weight.values
            row += part.n
            others.append((weight.scale, weight.zero_points, weight.global_scale))
        assert values is not None
        return Weight(format, values, *map(_stacked, zip(*others, strict=True)))

    weight_only = any(part.weight_only for part in parts)
    return parts[0]._replace(n=n, format=format, read=read, weight_only=weight_only)


def stack_experts(by_expert: list[list[LazyWeight]], kept: range, dtype: torch.dtype) -> LazyWeight:
    """The parts of the `kept` experts, one below another. The result has the input orders of all experts.

    One GEMM serves them all. So if they differ in format, all are dequantized to `dtype`.
    """
    if not alike([*chain(*by_expert)]) or not all(map(share_input_order, by_expert)):
        by_expert = [[dequantized(part, dtype) for part in parts] for parts in by_expert]
    weight = fuse([*chain(*by_expert[kept.start : kept.stop])])
    if weight.input_order is None:
        return weight
    orders = [parts[0].input_order.columns for parts in by_expert if parts[0].input_order]
    return weight._replace(input_order=InputOrder(torch.stack(orders), weight.input_order.width))


def _stacked(tensors: tuple[Tensor, ...]) -> Tensor | None:
    return None if tensors[0] is None else torch.cat(tensors)


def _with_finer_blocks(part: LazyWeight, format: WeightFormat) -> Weight:
    weight = part.read()
    block = part.format.block
    if block is None or block == format.block:
        return weight

    def refined(grid: Tensor | None) -> Tensor | None:
        return None if grid is None else Shard.of(part.n, part.k).scales(grid, block, format.block)

    return weight._replace(
        format=format, scale=refined(weight.scale), zero_points=refined(weight.zero_points)
    )


def _common_block(parts: list[LazyWeight]) -> ScaleBlock | None:
    """The largest scale block that straddles neither two parts nor two blocks of one part."""
    k = parts[0].k
    heights = [part.n for part in parts[:-1]]
    widths = []
    for part in parts:
        if part.format.block is None:
            return None
        height, width = part.format.block
        if height < part.n or part.format.table:
            heights.append(height)
        if width < k:
            widths.append(width)
    return math.gcd(*heights), math.gcd(*widths) or k
