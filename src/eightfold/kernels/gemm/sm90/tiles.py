"""The rule that gives Hopper's GEMM a tiling for every shape: the cheapest under a model of the card."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.gemm.op import LinearProblem

TURN = 4  # stages whose scales arrive together

_MOST_STAGES = 12
_MULTIPLY_ADDS_PER_CLOCK = 4096
_L2_BYTES_PER_CLOCK = 56  # for each SM, when all of them read
_HANDOVER_CLOCKS = 50  # lost at each stage
_SEGMENT_CLOCKS = 10  # and for each of its scales of w
_TILE_CLOCKS = 900  # to finish a tile
_GATING_CLOCKS = 2000  # more, for a gated one
_CLUSTER_GAIN = 0.02
_LAUNCH_CLOCKS = 4000  # of a SiLU kernel, however small
_SILU_INPUTS_PER_CLOCK = 700


@dataclass(frozen=True)
class Tiling:
    """The names are those of the kernel's macros."""

    consumers: int
    width: int
    panels: int = 1
    cluster: int = 1
    stages: int = 0

    @property
    def m(self) -> int:
        return 64 * self.consumers

    @property
    def n(self) -> int:
        return self.width * self.panels

    def segment(self, problem: LinearProblem) -> int:
        """The columns of a tile that always share a scale, or 0 if each has its own."""
        assert problem.block is not None
        if problem.block[0] >= problem.n:
            return self.n
        common = math.gcd(self.width, problem.block[0])
        return 0 if common % 16 else common

    def shared_memory(self, experts: int, gated: bool = False) -> int:
        stages = self.stages * ((self.m + self.n) * GROUP + 16)
        scales = (cdiv(self.stages, TURN) + 1) * (4 * TURN * (self.m + 16) + 16)
        out_row = (self.n // 2 if gated else 2 * self.n) + (16 if experts or gated else 0)
        return stages + scales + self.m * out_row + 16 * self.consumers + 4 * (experts + 1)

    def filling(self, device: Device, experts: int, gated: bool = False) -> "Tiling":
        """With as many stages as fit."""
        deeper = (replace(self, stages=stages) for stages in range(_MOST_STAGES, 0, -1))
        return next(
            tiling for tiling in deeper if tiling.shared_memory(experts, gated) <= device.shared_memory
        )


def ranked(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> list[Tiling]:
    tilings = candidates(problem, device, experts, gated)
    return sorted(tilings, key=lambda tiling: _clocks(tiling, problem, device, gated))


def candidates(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> Iterator[Tiling]:
    # Gathering x is slow, so each gathered row must meet many columns. Gating needs a group of each half.
    shapes = [(GROUP, 2)]
    if not experts and not gated:
        shapes += [(112, 2), *((width, 1) for width in range(16, 193, 16))]
    for consumers, cluster in _heights(problem, experts):
        for width, panels in shapes:
            yield Tiling(consumers, width, panels, cluster).filling(device, experts, gated)


def gating_pays(problem: LinearProblem, device: Device) -> bool:
    """False where gated tiles, which have one width, leave so many SMs idle that two launches are faster."""
    fused, plain = (
        _clocks(ranked(problem, device, 0, gated)[0], problem, device, gated) for gated in (True, False)
    )
    return fused < plain + _LAUNCH_CLOCKS + problem.rows * problem.n / _SILU_INPUTS_PER_CLOCK


def _heights(problem: LinearProblem, experts: int) -> list[tuple[int, int]]:
    """Consumers in a block, and blocks in a cluster."""
    if problem.rows <= (128 if experts else 64):
        return [(1, 1)]
    if experts:
        return [(2, 1)]
    return [(2, 1), (1, 2)] if problem.rows <= 128 else [(2, 1), (2, 2), (1, 2)]


def _clocks(tiling: Tiling, problem: LinearProblem, device: Device, gated: bool) -> float:
    m, n, cluster = tiling.m, tiling.n, tiling.cluster
    tiles = problem.matrices * cdiv(problem.rows, m * cluster) * cdiv(problem.n, n)
    waves = cdiv(tiles, device.sm_count // cluster)
    multiplying = m * n * GROUP / _MULTIPLY_ADDS_PER_CLOCK + _HANDOVER_CLOCKS
    multiplying += _SEGMENT_CLOCKS * (n // (tiling.segment(problem) or n))
    if tiling.consumers == 1:
        multiplying += n  # no other consumer has the tensor cores while it adds
    stage = max(multiplying, (m + n) * GROUP / _L2_BYTES_PER_CLOCK)
    # Where M has no bound, single tiles fit it better than pairs. But waves of narrow ones would swamp L2.
    if cluster > 1 and (problem.tokens.high or (n <= GROUP and waves > 1)):
        stage *= 1 - _CLUSTER_GAIN
    return waves * (cdiv(problem.k, GROUP) * stage + _TILE_CLOCKS + gated * _GATING_CLOCKS)
