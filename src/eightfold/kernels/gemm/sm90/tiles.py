"""Chooses the tiling of Hopper's GEMM for any shape: the cheapest under a cost model of the card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.gemm.op import LinearProblem

STAGES_PER_TURN = 4  # a turn is a run of pipeline stages whose scales are loaded together

_MAX_STAGES = 12

# The cost model
_MULTIPLY_ADDS_PER_CLOCK = 4096
_L2_BYTES_PER_CLOCK = 56  # per SM, when all SMs are reading
_HANDOVER_CLOCKS = 50  # lost at each stage
_SEGMENT_CLOCKS = 10  # lost for each weight scale in a stage
_TILE_CLOCKS = 900  # a tile's epilogue
_GATING_CLOCKS = 2000  # added to the epilogue of a gated tile
_CLUSTER_GAIN = 0.02
_LAUNCH_CLOCKS = 4000  # the fixed cost of a separate SiLU kernel
_SILU_INPUTS_PER_CLOCK = 700


@dataclass(frozen=True)
class Tiling:
    """The field names are those of the kernel's macros."""

    consumers: int  # warpgroups that multiply, each with 64 of the tile's rows
    width: int  # columns in one panel, which is one wgmma instruction wide
    panels: int = 1
    cluster: int = 1  # thread blocks that share a weight tile
    stages: int = 0

    @property
    def m(self) -> int:
        return 64 * self.consumers

    @property
    def n(self) -> int:
        return self.width * self.panels

    def segment(self, problem: LinearProblem) -> int:
        """How many adjacent columns of a tile always share a scale, or 0 if each column has its own."""
        assert problem.block is not None
        if problem.block[0] >= problem.n:
            return self.n
        common = math.gcd(self.width, problem.block[0])
        return 0 if common % 16 else common

    def shared_memory(self, experts: int, gated: bool = False) -> int:
        stages = self.stages * ((self.m + self.n) * GROUP + 16)
        scales = (cdiv(self.stages, STAGES_PER_TURN) + 1) * (4 * STAGES_PER_TURN * (self.m + 16) + 16)
        out_row = self.n // 2 if gated else 2 * self.n
        if experts or gated:
            out_row += 16  # padding
        return stages + scales + self.m * out_row + 16 * self.consumers + 4 * (experts + 1)

    def with_max_stages(self, device: Device, experts: int, gated: bool = False) -> "Tiling":
        """With as many stages as fit."""
        deeper = (replace(self, stages=stages) for stages in range(_MAX_STAGES, 0, -1))
        return next(
            tiling for tiling in deeper if tiling.shared_memory(experts, gated) <= device.shared_memory
        )


def ranked(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> list[Tiling]:
    """The candidate tilings, fastest first."""
    tilings = candidates(problem, device, experts, gated)
    return sorted(tilings, key=lambda tiling: _clocks(tiling, problem, device, gated))


def candidates(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> Iterator[Tiling]:
    # Experts and gating need the widest tile. Gathering x is slow, so each gathered row must be used for
    # many columns. Gating needs 128 columns of the gate and 128 of up.
    shapes = [(GROUP, 2)]
    if not experts and not gated:
        shapes.append((112, 2))
        shapes += [(width, 1) for width in range(16, 193, 16)]
    for consumers, cluster in _heights(problem, experts):
        for width, panels in shapes:
            yield Tiling(consumers, width, panels, cluster).with_max_stages(device, experts, gated)


def gating_pays(problem: LinearProblem, device: Device) -> bool:
    """False if gated tiles, whose width is fixed, leave so many SMs idle that two launches are faster."""
    # With one row of tiles, memory sets the pace, and two thirds of the SMs are enough to keep it busy.
    if 32 < problem.rows <= 64 and 2 / 3 <= problem.n / (2 * GROUP) / device.sm_count <= 1:
        return True

    def best_clocks(gated: bool) -> float:
        best = ranked(problem, device, experts=0, gated=gated)[0]
        return _clocks(best, problem, device, gated)

    return (
        best_clocks(gated=True)
        < best_clocks(gated=False) + _LAUNCH_CLOCKS + problem.rows * problem.n / _SILU_INPUTS_PER_CLOCK
    )


def _heights(problem: LinearProblem, experts: int) -> list[tuple[int, int]]:
    """The pairs of (consumers in a thread block, thread blocks in a cluster) that are worth ranking."""
    if problem.rows <= (128 if experts else 64):
        return [(1, 1)]
    if experts:
        return [(2, 1)]
    if problem.rows <= 128:
        return [(2, 1), (1, 2)]
    return [(2, 1), (2, 2), (1, 2)]


def _clocks(tiling: Tiling, problem: LinearProblem, device: Device, gated: bool) -> float:
    m = tiling.m
    n = tiling.n
    cluster = tiling.cluster
    tiles = problem.matrices * cdiv(problem.rows, m * cluster) * cdiv(problem.n, n)
    waves = cdiv(tiles, device.sm_count // cluster)
    multiplying = m * n * GROUP / _MULTIPLY_ADDS_PER_CLOCK + _HANDOVER_CLOCKS
    multiplying += _SEGMENT_CLOCKS * (n // (tiling.segment(problem) or n))
    if tiling.consumers == 1:
        multiplying += n  # the tensor cores are idle while the only consumer accumulates
    stage = max(multiplying, (m + n) * GROUP / _L2_BYTES_PER_CLOCK)
    # If M is unbounded, single tiles fit it better than clusters of two. But several waves of narrow single
    # tiles would saturate L2.
    if cluster > 1 and (problem.tokens.high or (n <= GROUP and waves > 1)):
        stage *= 1 - _CLUSTER_GAIN
    return waves * (cdiv(problem.k, GROUP) * stage + _TILE_CLOCKS + gated * _GATING_CLOCKS)
