"""Chooses the Triton GEMM's tiling, for any shape and GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv, next_power_of_two
from eightfold.kernels.gemm.objections import streams_lm_head
from eightfold.kernels.gemm.op import LinearProblem

_MAX_SPLITS = 16
_MMA_SYNC_CAPABILITIES = (80, 86, 89, 120)


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    swap: bool  # compute weight @ x.T
    warps: int
    stages: int
    splits: int = 1  # split-K: the programs that share one output tile, each with a range of K


def most_row_tiles(rows: int, experts: int, height: int) -> int:
    """An upper bound on the number of row tiles under any routing. Each expert's rows start a new tile."""
    return (rows + min(experts, rows) * (height - 1)) // height


def choose_tiling(problem: LinearProblem, device: Device, fp8_dot: bool) -> Tiling:
    tokens = max(next_power_of_two(problem.rows), 16)
    tile_k = _tile_k(problem, fp8_dot)
    if not fp8_dot and (problem.dtype == torch.float32 or device.capability == 75):
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        tiling = Tiling(min(tokens, 32), 32, min(tile_k, 32), swap=False, warps=4, stages=2)
    elif tokens <= 16 and not fp8_dot:
        # With two warps Hopper uses mma.sync, whose operand layout makes decoding a third cheaper.
        tiling = Tiling(16, 32, tile_k, swap=True, warps=2, stages=5)
    elif streams_lm_head(problem, device):
        tiling = Tiling(tokens, 128, tile_k, swap=True, warps=4, stages=4)
    elif tokens <= 32:
        # The matrix instruction needs 64 rows but only 16 columns, so the tokens go on its narrow side.
        tiling = Tiling(tokens, 64, tile_k, swap=True, warps=4, stages=4)
    elif tokens <= 128:
        tiling = Tiling(64, 64, tile_k, swap=False, warps=4, stages=4)
    elif problem.matrices * cdiv(tokens, 128) * cdiv(problem.n, 128) < 0.9 * device.sm_count:
        tiling = Tiling(64, 128, tile_k, swap=False, warps=4, stages=4)
    else:
        tiling = Tiling(128, 128, tile_k, swap=False, warps=8, stages=4)
    tiling = _shrunk_to_fit(tiling, problem, device, fp8_dot)
    if tiling.warps == 8 and tiling.stages == 2 and device.capability in _MMA_SYNC_CAPABILITIES:
        # The largest tile takes all of an SM's registers, so no other program hides its loads. Two buffers
        # fit, and for mma.sync Triton allocates one buffer fewer than there are stages.
        tiling = replace(tiling, stages=3)
    return replace(tiling, splits=_count_splits(tiling, problem, device))


def candidates(problem: LinearProblem, device: Device, fp8_dot: bool) -> Iterator[Tiling]:
    """For tuning: the default tiling, then variants that each differ from it in one respect."""
    default = choose_tiling(problem, device, fp8_dot)
    yield default
    steps = cdiv(problem.k, default.k)
    tallest = min(max(next_power_of_two(problem.rows), 16), 128)
    if problem.tokens.high is not None and _count_tiles(default, problem) < 4 * device.sm_count:
        for splits in (min(2 * default.splits, _MAX_SPLITS), cdiv(default.splits, 2)):
            yield replace(default, splits=cdiv(steps, cdiv(steps, splits)))
    shapes = [
        (default.m, 2 * default.n),
        (default.m, default.n // 2),
        (2 * default.m, default.n),
        (default.m // 2, default.n),
    ]
    for m, n in shapes:
        if 16 <= m <= tallest and 32 <= n <= 256 and m * n <= 128 * 128:
            # Four warps have too few registers for the float32 accumulator of the largest tile.
            warps = 8 if m * n == 128 * 128 else min(default.warps, 4)
            tiling = _shrunk_to_fit(replace(default, m=m, n=n, warps=warps), problem, device, fp8_dot)
            yield replace(tiling, splits=_count_splits(tiling, problem, device))
    for stages in (default.stages + 2, max(default.stages - 1, 2)):
        yield _shrunk_to_fit(replace(default, stages=stages), problem, device, fp8_dot)
    yield replace(default, warps=8 if default.warps == 4 else 4)


def _tile_k(problem: LinearProblem, fp8_dot: bool) -> int:
    """The tile's K. A tile never straddles two of the weight's scale blocks, or two of x's scale groups."""
    if problem.block is None or problem.block[1] >= problem.k:
        return GROUP
    width = problem.block[1]
    if fp8_dot:
        return math.gcd(width, GROUP)
    return min(max(next_power_of_two(width), 16), GROUP)


def _shrunk_to_fit(tiling: Tiling, problem: LinearProblem, device: Device, fp8_dot: bool) -> Tiling:
    """Drops pipeline stages, and then halves the tile's K, until the tiling fits in shared memory."""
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


def _count_tiles(tiling: Tiling, problem: LinearProblem) -> int:
    return problem.matrices * cdiv(problem.rows, tiling.m) * cdiv(problem.n, tiling.n)


def _count_splits(tiling: Tiling, problem: LinearProblem, device: Device) -> int:
    """Splits K until there are enough programs to saturate memory, but leaves each program a few steps."""
    if problem.tokens.high is None:
        return 1
    tiles = _count_tiles(tiling, problem)
    programs = device.sm_count * 8 // tiling.warps
    if tiling.n == 128:
        programs //= 2
    steps = cdiv(problem.k, tiling.k)
    # Partial sums go through global memory, which costs more with more tokens.
    splits = max(min(programs // tiles, steps // (tiling.m // 4), _MAX_SPLITS), 1)
    return cdiv(steps, cdiv(steps, splits))
