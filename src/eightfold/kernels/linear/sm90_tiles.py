"""The rule that gives Hopper's GEMM a tiling for every shape: the cheapest under a model of the card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eightfold.dispatch import Device
from eightfold.kernels.fp8 import GROUP, cdiv
from eightfold.kernels.linear import LinearProblem

_MOST_STAGES = 12
_MULTIPLY_ADDS_PER_CLOCK = 4096
_L2_BYTES_PER_CLOCK = 56  # for each SM, when all of them read
_SHARED_BYTES_PER_CLOCK = 150
_STAGE_CLOCKS = 250  # the least for one turn of a consumer
_HANDOVER_CLOCKS = 100  # lost at each stage
_TILE_CLOCKS = 1500  # to finish a tile


@dataclass(frozen=True)
class Tiling:
    """The names are those of the kernel's macros."""

    consumers: int
    slabs: int
    width: int
    panels: int = 1
    stages: int = 0

    @property
    def m(self) -> int:
        return 64 * self.slabs * self.consumers

    @property
    def n(self) -> int:
        return self.width * self.panels

    def shared_memory(self, experts: int) -> int:
        stage = (self.m + self.n) * GROUP + 4 * (self.m + 16) + 16
        return self.stages * stage + 2 * self.m * self.n + (16 * self.m + 4 * (experts + 1) if experts else 0)

    def filling(self, device: Device, experts: int) -> "Tiling":
        """With as many stages as fit."""
        deeper = (replace(self, stages=stages) for stages in range(_MOST_STAGES, 0, -1))
        return next(tiling for tiling in deeper if tiling.shared_memory(experts) <= device.shared_memory)


def choose_tiling(problem: LinearProblem, device: Device, experts: int) -> Tiling:
    return ranked(problem, device, experts)[0]


def ranked(problem: LinearProblem, device: Device, experts: int) -> list[Tiling]:
    return sorted(candidates(problem, device, experts), key=lambda tiling: _clocks(tiling, problem, device))


def candidates(problem: LinearProblem, device: Device, experts: int) -> Iterator[Tiling]:
    if experts:
        # Gathering x is slow, so each gathered row must meet many columns.
        tilings = [Tiling(1 if problem.rows <= 128 else 2, 1, 128, panels=2)]
    else:
        tilings = [Tiling(1 if problem.rows <= 64 else 2, 1, width) for width in range(16, 193, 16)]
        tilings += [Tiling(2, 2, width) for width in (96, 112, 128) if problem.rows > 128]
    return (tiling.filling(device, experts) for tiling in tilings)


def _clocks(tiling: Tiling, problem: LinearProblem, device: Device) -> float:
    m, n = tiling.m, tiling.n
    tiles = problem.matrices * cdiv(problem.rows, m) * cdiv(problem.n, n)
    waves = cdiv(tiles, device.sm_count)
    pieces = tiling.consumers * tiling.slabs * tiling.panels
    stage = max(
        m * n * GROUP / _MULTIPLY_ADDS_PER_CLOCK,
        (m + n) * GROUP / _L2_BYTES_PER_CLOCK,
        (pieces * (64 + tiling.width) + m + n) * GROUP / _SHARED_BYTES_PER_CLOCK,
        _STAGE_CLOCKS,
    )
    return waves * (cdiv(problem.k, GROUP) * (stage + _HANDOVER_CLOCKS) + _TILE_CLOCKS)
