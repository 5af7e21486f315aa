"""The rule that gives the Triton GEMM a tiling for every shape and GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv, next_power_of_two
from eightfold.kernels.gemm.op import LinearProblem

_MOST_SPLITS = 16


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    swap: bool  # compute weight @ x.T
    warps: int
    stages: int
    splits: int = 1  # programs that share one output tile, each with a stretch of K


def most_row_tiles(rows: int, experts: int, height: int) -> int:
    """However the rows fall among the experts, each of which starts a new tile."""
    return (rows + min(experts, rows) * (height - 1)) // height


def choose_tiling(problem: LinearProblem, device: Device, fp8_dot: bool) -> Tiling:
    tokens = max(next_power_of_two(problem.rows), 16)
    depth = _depth(problem, fp8_dot)
    if not fp8_dot and (problem.dtype == torch.float32 or device.capability == 75):
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        tiling = Tiling(min(tokens, 32), 32, min(depth, 32), swap=False, warps=4, stages=2)
    elif tokens <= 16 and not fp8_dot:
        # With two warps Hopper uses mma.sync, whose operand layout makes decoding a third cheaper.
        tiling = Tiling(16, 32, depth, swap=True, warps=2, stages=5)
    elif tokens <= 32:
        # The matrix instruction wants 64 rows but takes 16 columns, so the tokens go on its narrow side.
        tiling = Tiling(tokens, 64, depth, swap=True, warps=4, stages=4)
    elif tokens <= 128:
        tiling = Tiling(64, 64, depth, swap=False, warps=4, stages=4)
    elif problem.matrices * cdiv(tokens, 128) * cdiv(problem.n, 128) < 0.9 * device.sm_count:
        tiling = Tiling(64, 128, depth, swap=False, warps=4, stages=4)
    else:
        tiling = Tiling(128, 128, depth, swap=False, warps=8, stages=4)
    tiling = _shrunk_to_fit(tiling, problem, device, fp8_dot)
    return replace(tiling, splits=_count_splits(tiling, problem, device))


def candidates(problem: LinearProblem, device: Device, fp8_dot: bool) -> Iterator[Tiling]:
    """The rule's choice, then its neighbours: each differs from it in one respect."""
    yield (rule := choose_tiling(problem, device, fp8_dot))
    steps, tallest = cdiv(problem.k, rule.k), min(max(next_power_of_two(problem.rows), 16), 128)
    if problem.tokens.high is not None and _count_tiles(rule, problem) < 4 * device.sm_count:
        for splits in (min(2 * rule.splits, _MOST_SPLITS), cdiv(rule.splits, 2)):
            yield replace(rule, splits=cdiv(steps, cdiv(steps, splits)))
    for m, n in ((rule.m, 2 * rule.n), (rule.m, rule.n // 2), (2 * rule.m, rule.n), (rule.m // 2, rule.n)):
        if 16 <= m <= tallest and 32 <= n <= 256 and m * n <= 128 * 128:
            # Four warps have no registers for the float32 sums of the largest tile.
            warps = 8 if m * n == 128 * 128 else min(rule.warps, 4)
            tiling = _shrunk_to_fit(replace(rule, m=m, n=n, warps=warps), problem, device, fp8_dot)
            yield replace(tiling, splits=_count_splits(tiling, problem, device))
    for stages in (rule.stages + 2, max(rule.stages - 1, 2)):
        yield _shrunk_to_fit(replace(rule, stages=stages), problem, device, fp8_dot)
    yield replace(rule, warps=8 if rule.warps == 4 else 4)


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


def _count_tiles(tiling: Tiling, problem: LinearProblem) -> int:
    return problem.matrices * cdiv(problem.rows, tiling.m) * cdiv(problem.n, tiling.n)


def _count_splits(tiling: Tiling, problem: LinearProblem, device: Device) -> int:
    """Splits K until the SMs have enough programs to keep memory busy, leaving each a few steps."""
    if problem.tokens.high is None:
        return 1
    tiles = _count_tiles(tiling, problem)
    programs = device.sm_count * 8 // tiling.warps
    if tiling.n == 128:
        programs //= 2
    steps = cdiv(problem.k, tiling.k)
    # The parts go through memory, and the more tokens there are, the more that costs.
    splits = max(min(programs // tiles, steps // (tiling.m // 4), _MOST_SPLITS), 1)
    return cdiv(steps, cdiv(steps, splits))
