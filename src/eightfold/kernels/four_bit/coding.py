"""The one 4-bit form: two codes to a byte, high nibble first, and a float32 scale for each group of a row.

Element (r, c) means `table[code(r, c)] * scale[r, c // group]`. A row of odd length ends in a spare nibble.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Draw
from eightfold.kernels import fp8

Table = tuple[float, ...]  # the values of the 16 codes


class Coding(NamedTuple):
    table: Table
    group: int


def _as_stored(values: list[float]) -> Table:
    return tuple(torch.tensor(values, dtype=torch.float32).tolist())


# Quantiles of a normal distribution, seven below zero and eight above.
_NF4_BELOW = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_NF4_ABOVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]

# For made-up weights. A checkpoint brings its own table, which is part of its problems. So these must have
# the bits that bitsandbytes stores, or what is tried or tuned from a config alone would not be reused.
TABLES: dict[str, Table] = {
    "nf4": _as_stored([*_NF4_BELOW, 0.0, *_NF4_ABOVE]),
    "fp4": _as_stored([sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]),
}


@cache
def table_on(table: Table, device: torch.device) -> Tensor:
    """Kept, as a copy from the host cannot be part of a CUDA graph."""
    return torch.tensor(table, dtype=torch.float32, device=device)


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K] to [N, ceil(K / 2)]."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, ::2] << 4 | codes[:, 1::2]


def unpack(packed: Tensor) -> Tensor:
    return torch.stack((packed >> 4, packed & 0xF), dim=-1).flatten(-2)


def dequantize(packed: Tensor, scale: Tensor, coding: Coding, k: int) -> Tensor:
    """The float32 [N, K] that the codes stand for."""
    values = table_on(coding.table, packed.device)[unpack(packed)[:, :k].int()]
    return fp8.dequantize(values, scale, (1, coding.group))


def draw_weight(n: int, k: int, group: int, draw: Draw) -> tuple[Tensor, Tensor]:
    """Codes and scales that keep activations near their size."""
    packed = draw.uniform(0, 255.9, n, fp8.cdiv(k, 2)).to(torch.uint8)
    return packed, draw.uniform(0.7, 2.9, n, fp8.cdiv(k, group)) * k**-0.5
