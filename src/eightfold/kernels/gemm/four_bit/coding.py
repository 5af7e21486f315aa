"""The 4-bit format: two codes per byte, high nibble first, and a float32 scale for each group of columns.

Element (r, c) means `table[code(r, c)] * scale[r, c // group]`. A row of odd length ends in a spare nibble.
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Draw
from eightfold.kernels.common import fp8

Table = tuple[float, ...]  # the values of the 16 codes


class Coding(NamedTuple):
    table: Table
    group: int


def _normal_float() -> Table:
    """NF4: evenly spaced quantiles of a normal distribution, seven below zero and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2

    def quantiles(count: int) -> list[float]:
        return [NormalDist().inv_cdf(0.5 + (outermost - 0.5) * step / count) for step in range(1, count + 1)]

    negative = [-value for value in reversed(quantiles(7))]
    positive = quantiles(8)
    return tuple(value / positive[-1] for value in [*negative, 0.0, *positive])


# For dummy weights and trials. A checkpoint stores its own table.
TABLES: dict[str, Table] = {
    "nf4": _normal_float(),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}


def usual_table(table: Table) -> Table:
    """The entry of `TABLES` that equals a checkpoint's table up to rounding, or else the table itself."""
    for known in TABLES.values():
        if all(abs(ours - theirs) < 1e-6 for ours, theirs in zip(known, table, strict=True)):
            return known
    return table


@cache
def table_on(table: Table, device: torch.device) -> Tensor:
    """Cached, because a copy from the host cannot be part of a CUDA graph."""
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
    """Random codes and scales, sized so that outputs are about as large as inputs."""
    packed = draw.uniform(0, 255.9, n, fp8.cdiv(k, 2)).to(torch.uint8)
    return packed, draw.uniform(0.7, 2.9, n, fp8.cdiv(k, group)) * k**-0.5
