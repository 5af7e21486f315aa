"""The rule that gives the Triton GEMM a tiling for every shape and GPU."""

import math
from dataclasses import dataclass, replace

import torch

from eightfold.dispatch import Device
from eightfold.kernels.fp8 import GROUP, cdiv, next_power_of_two
from eightfold.kernels.linear import LinearProblem


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    splits: int  # programs that share one output tile, each with a stretch of K
    swap: bool  # compute weight @ x.T
    warps: int
    stages: int


def choose_tiling(problem: LinearProblem, device: Device, fp8_dot: bool) -> Tiling:
    tokens = problem.tokens.high
    depth = _depth(problem, fp8_dot)
    if not fp8_dot and (problem.dtype == torch.float32 or device.capability == 75):
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        tiling = Tiling(16 if tokens == 16 else 32, 32, min(depth, 32), 1, False, 4, 2)
    elif tokens is not None and tokens <= 128:
        # The matrix instruction wants 64 rows but takes 16 columns, so the tokens go on its narrow side.
        tiling = Tiling(min(tokens, 64), 64, depth, 1, True, 4, 4)
    elif tokens is not None:
        tiling = Tiling(64, 128, depth, 1, False, 4, 4)
    else:
        tiling = Tiling(128, 128, depth, 1, False, 8, 3)
    tiling = _shrunk_to_fit(tiling, problem, device, fp8_dot)
    return replace(tiling, splits=_count_splits(tiling, problem, device))


def _depth(problem: LinearProblem, fp8_dot: bool) -> int:
    """The tile's K. A tile never crosses a border of the weight's scale blocks or of x's groups."""
    if problem.block is None or problem.block[1] >= problem.k:
        return GROUP
    width = problem.block[1]
    return math.gcd(width, GROUP) if fp8_dot else min(max(next_power_of_two(width), 16), GROUP)


def _shrunk_to_fit(tiling: Tiling, problem: LinearProblem, device: Device, fp8_dot: bool) -> Tiling:
    x_bytes = 1 if fp8_dot else problem.dtype.itemsize
    weight_bytes = 1 if problem.block else problem.dtype.itemsize
    while True:
        staged = tiling.stages * tiling.k * (tiling.m * x_bytes + tiling.n * weight_bytes)
        decoded = 0 if weight_bytes == x_bytes else tiling.k * tiling.n * x_bytes
        scales = 4 * tiling.stages * (tiling.m + tiling.n)
        if staged + decoded + scales + 1024 <= device.shared_memory:
            return tiling
        if tiling.stages > 2:
            tiling = replace(tiling, stages=tiling.stages - 1)
        else:
            tiling = replace(tiling, k=tiling.k // 2)


def _count_splits(tiling: Tiling, problem: LinearProblem, device: Device) -> int:
    """Splits K until the SMs have enough programs to keep memory busy, leaving each a few steps."""
    if problem.tokens.high is None:
        return 1
    tiles = cdiv(problem.tokens.high, tiling.m) * cdiv(problem.n, tiling.n)
    wanted = device.sm_count * (3 if tiling.m <= 32 else 1)
    steps = cdiv(problem.k, tiling.k)
    splits = max(min(wanted // tiles, steps // 4, 8), 1)
    return cdiv(steps, cdiv(steps, splits))
