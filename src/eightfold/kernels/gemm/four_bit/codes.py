"""4-bit codes: what they stand for, and how kernels find them packed."""

from functools import cache
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

Table = tuple[float, ...]  # the values of the 16 codes


def _normal_float() -> Table:
    """NF4: evenly spaced quantiles of a normal distribution, seven below zero and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2

    def quantiles(count: int) -> list[float]:
        return [NormalDist().inv_cdf(0.5 + (outermost - 0.5) * step / count) for step in range(1, count + 1)]

    negative = [-value for value in reversed(quantiles(7))]
    positive = quantiles(8)
    return tuple(value / positive[-1] for value in [*negative, 0.0, *positive])


INT4: Table = tuple(map(float, range(-8, 8)))  # symmetric integers: the zero point is 8
UINT4: Table = tuple(map(float, range(16)))  # integers that come with zero points
E2M1: Table = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))

# For dummy weights and trials. A bitsandbytes checkpoint stores its own table.
BITSANDBYTES_TABLES: dict[str, Table] = {
    "nf4": _normal_float(),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}


def usual_table(table: Table | None) -> Table | None:
    """The bitsandbytes table that equals a checkpoint's up to rounding, or else the table itself."""
    for known in BITSANDBYTES_TABLES.values():
        if table and all(abs(ours - theirs) < 1e-6 for ours, theirs in zip(known, table, strict=True)):
            return known
    return table


@cache
def table_on(table: Table, device: torch.device) -> Tensor:
    """Cached, because a copy from the host cannot be part of a CUDA graph."""
    return torch.tensor(table, dtype=torch.float32, device=device)


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K] to [N, ceil(K / 2)], high nibble first. A row of odd length ends in a spare nibble."""
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()


def unpack(packed: Tensor) -> Tensor:
    return torch.stack((packed >> 4, packed & 0xF), dim=-1).flatten(-2)
