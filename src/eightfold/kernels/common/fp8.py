"""The FP8 format that all kernels read: e4m3 codes, and a float32 grid of scales with a stated block size.

Element (r, c) means `codes[r, c] * scale[r // block[0], c // block[1]]`. Edge blocks may be short.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # an all-zero block gets this, so nothing divides by zero
GROUP = 128  # activations carry one scale per token and this many channels

ScaleBlock = tuple[int, int]  # the rows and columns that share one scale


class Quantized(NamedTuple):
    """`codes` is e4m3 [M, K]; `scale` is its float32 grid, [M, ceil(K / 128)] for activations."""

    codes: Tensor
    scale: Tensor


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def grid_shape(rows: int, columns: int, block: ScaleBlock) -> tuple[int, int]:
    return cdiv(rows, block[0]), cdiv(columns, block[1])


def quantize(values: Tensor, block: ScaleBlock = (1, GROUP)) -> Quantized:
    """Scales each block of a 2-D tensor so that its largest magnitude becomes 448."""
    rows, columns = values.shape
    tiles = _as_tiles(values, block)
    largest = tiles.abs().amax(dim=(1, 3), keepdim=True)
    # On a GPU, dividing by a Python number multiplies by its reciprocal; a tensor matches the CPU.
    scale = (largest / torch.full_like(largest, FP8_MAX)).clamp(min=SMALLEST_SCALE)
    codes = (tiles / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)  # some torch versions overflow to NaN
    return Quantized(_from_tiles(codes, rows, columns), scale.flatten(2).flatten(0, 1))


def dequantize(codes: Tensor, scale: Tensor, block: ScaleBlock = (1, GROUP)) -> Tensor:
    """The float32 values that the codes stand for."""
    return _from_tiles(_as_tiles(codes, block) * scale[:, None, :, None], *codes.shape)


def _as_tiles(values: Tensor, block: ScaleBlock) -> Tensor:
    """float32 [grid rows, block rows, grid columns, block columns], with edge blocks padded by zeros."""
    rows, columns = values.shape
    height = min(block[0], max(rows, 1))
    width = min(block[1], max(columns, 1))
    padded = F.pad(values.float(), (0, -columns % width, 0, -rows % height))
    return padded.reshape(cdiv(rows, height), height, cdiv(columns, width), width)


def _from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
