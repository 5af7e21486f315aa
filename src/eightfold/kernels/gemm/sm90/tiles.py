"""Chooses the tilings of Hopper's GEMM for any shape and token count, by a cost model of the card.

Every SM works through whole tiles, so the best tile is one whose count fills the last wave. That depends on
M, so a bucket gets a few tilings, and each call takes the one that fits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.gemm.op import LinearProblem

STAGES_PER_TURN = 4  # a turn is a run of pipeline stages whose scales are loaded together
CONSUMER_ROWS = 64
# A band of about this many rows makes the tiles in flight a square, which reads the least through L2.
MAX_BAND_ROWS = 2560

_MAX_STAGES = 12
_MAX_FITTED_TOKENS = 16_384  # more tokens take the same tiling as this many
# Each tiling is a binary to compile and try. So a bucket gets another only if that saves this much somewhere.
_WORTH_A_BINARY = 1.03

# The cost models, which are fitted to an H100
_MULTIPLY_ADDS_PER_CLOCK = 4096
_GATING_CLOCKS = 2000  # added to the epilogue of a gated tile
_LAUNCH_CLOCKS = 4000  # the fixed cost of a separate SiLU kernel
_SILU_INPUTS_PER_CLOCK = 700

# Up to 128 tokens, where a launch mostly waits for the weight
_FEW_TOKENS = 128
_STREAMED_BYTES_PER_CLOCK = 56  # per SM, when all SMs are reading
_HANDOVER_CLOCKS = 50  # lost at each stage
_STREAMED_SEGMENT_CLOCKS = 10  # lost for each weight scale in a stage
_STREAMED_TILE_CLOCKS = 900  # a tile's epilogue
_CLUSTER_GAIN = 0.02

# More tokens
_SEGMENT_CLOCKS = 3.7
# Lost for each column of a stage, if a consumer lacks the registers to start a product while it adds the last
_LONE_CONSUMER_CLOCKS = 0.63
_THREE_CONSUMERS_CLOCKS = 0.1
_SM_BYTES_PER_CLOCK = 74  # what one SM can receive
_L2_BYTES_PER_CLOCK = 45  # per SM, when all SMs are reading
_NEIGHBOURS = 16  # thread blocks whose reads of the same bytes count once in L2
_UNSHARED_W_COST = 2.1  # of a byte of w that no cluster shares, against a byte of x
_CROWDING_PER_BYTE = (
    1.6e-8  # a large band of x crowds L2, and each of its bytes makes this share of reads miss
)
_MAX_CROWDING = 0.4
_TILE_CLOCKS = 280  # a tile's epilogue, without its stores
_STORE_CLOCKS = 40  # for each of a tile's TMA stores
_LAST_TILE_CLOCKS = 0.095  # for each result of the last tile, whose stores nothing hides
_CLUSTER_CLOCKS = 150  # added to the launch
_IDLE_SM_REFUND = 0.36  # idle SMs leave their share of the power and of L2 to the others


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
        return CONSUMER_ROWS * self.consumers

    @property
    def n(self) -> int:
        return self.width * self.panels

    @property
    def store_width(self) -> int:
        """The columns in one TMA store."""
        return math.gcd(self.n, 64)

    def segment(self, problem: LinearProblem) -> int:
        """How many adjacent columns of a tile always share a scale, or 0 if each column has its own."""
        assert problem.block is not None
        if problem.block[0] >= problem.n:
            return self.n
        common = math.gcd(self.width, problem.block[0])
        return 0 if common % 16 else common

    def last_column(self, problem: LinearProblem) -> int:
        """Where the rightmost tile starts: as far left as covers N, and keeps each segment in one scale."""
        assert problem.block is not None
        has_row_blocks = 1 < problem.block[0] < problem.n
        alignment = self.segment(problem) if has_row_blocks else 16
        return max(cdiv(problem.n - self.n, alignment), 0) * alignment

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


@cache
def choose_tilings(problem: LinearProblem, device: Device, gated: bool = False) -> tuple[Tiling, ...]:
    """A dense GEMM's tiling for up to 64 tokens, up to 128, and so on. The last serves any more tokens."""
    first = cdiv(problem.tokens.low, CONSUMER_ROWS)
    last = max(cdiv(problem.tokens.high or _MAX_FITTED_TOKENS, CONSUMER_ROWS), first)
    rows = CONSUMER_ROWS * np.arange(first, last + 1)
    tilings = list(candidates(problem, device, experts=0, gated=gated))
    clocks = np.stack([_clocks(tiling, rows, problem, device, gated) for tiling in tilings])
    slowdowns = clocks / clocks.min(axis=0)  # [tiling, token count]

    # Start with the best on average, and keep adding the one that helps most.
    kept = [int(slowdowns.mean(axis=1).argmin())]
    while True:
        so_far = slowdowns[kept].min(axis=0)
        too_slow = so_far > _WORTH_A_BINARY
        if not too_slow.any():
            break
        kept.append(int(np.minimum(slowdowns, so_far)[:, too_slow].mean(axis=1).argmin()))
    chosen = [tilings[kept[index]] for index in slowdowns[kept].argmin(axis=0)]
    below_bucket = [chosen[0]] * (first - 1)
    return (*below_bucket, *chosen)


def ranked(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> list[Tiling]:
    """The candidate tilings, fastest first at the top of the bucket."""
    tilings = candidates(problem, device, experts, gated)
    return sorted(tilings, key=lambda tiling: _clocks_at_top(tiling, problem, device, gated))


def candidates(problem: LinearProblem, device: Device, experts: int, gated: bool = False) -> Iterator[Tiling]:
    # Experts and gating need the widest tile. Gathering x is slow, so each gathered row must be used for
    # many columns. Gating needs 128 columns of the gate and 128 of up.
    shapes = [(GROUP, 2)]
    if not experts and not gated:
        shapes.append((112, 2))
        shapes += [(width, 1) for width in range(16, 193, 16)]
    for consumers, cluster in _heights(problem, experts):
        for width, panels in shapes:
            if consumers < 3 or width * panels <= GROUP:  # three consumers have fewer registers each
                yield Tiling(consumers, width, panels, cluster).with_max_stages(device, experts, gated)


def gating_pays(problem: LinearProblem, device: Device) -> bool:
    """False if gated tiles, whose width is fixed, leave so many SMs idle that two launches are faster."""
    # With one row of tiles, memory sets the pace, and two thirds of the SMs are enough to keep it busy.
    if 32 < problem.rows <= 64 and 2 / 3 <= problem.n / (2 * GROUP) / device.sm_count <= 1:
        return True

    def best_clocks(gated: bool) -> float:
        best = ranked(problem, device, experts=0, gated=gated)[0]
        return _clocks_at_top(best, problem, device, gated)

    silu_clocks = _LAUNCH_CLOCKS + problem.rows * problem.n / _SILU_INPUTS_PER_CLOCK
    return best_clocks(gated=True) < best_clocks(gated=False) + silu_clocks


def _heights(problem: LinearProblem, experts: int) -> list[tuple[int, int]]:
    """The pairs of (consumers in a thread block, thread blocks in a cluster) that are worth ranking."""
    if problem.rows <= (128 if experts else 64):
        return [(1, 1)]
    if experts:
        return [(2, 1)]
    if problem.rows <= _FEW_TOKENS:
        return [(2, 1), (1, 2)]
    return [(consumers, cluster) for consumers in (2, 1, 3) for cluster in (1, 2)]


def _clocks_at_top(tiling: Tiling, problem: LinearProblem, device: Device, gated: bool) -> float:
    return float(_clocks(tiling, np.array(problem.rows), problem, device, gated))


def _clocks(
    tiling: Tiling, rows: NDArray[np.int_], problem: LinearProblem, device: Device, gated: bool
) -> NDArray[np.float64]:
    """The time of a launch for each count of `rows`, apart from what every launch takes."""
    column_tiles = problem.matrices * cdiv(problem.n, tiling.n)
    clusters = np.ceil(rows / (tiling.m * tiling.cluster)) * column_tiles
    waves: NDArray[np.float64] = np.ceil(clusters / (device.sm_count // tiling.cluster))
    depth = cdiv(problem.k, GROUP)
    gating = gated * _GATING_CLOCKS
    if problem.rows <= _FEW_TOKENS:
        return waves * (depth * _streamed_stage_clocks(tiling, problem) + _STREAMED_TILE_CLOCKS + gating)

    busy_waves = np.ceil(rows / CONSUMER_ROWS) / tiling.consumers * column_tiles / device.sm_count
    stores = tiling.consumers * tiling.n // tiling.store_width
    epilogue = _TILE_CLOCKS + stores * _STORE_CLOCKS + gating
    tile = depth * _stage_clocks(tiling, rows, busy_waves / waves, problem) + epilogue
    paid_waves = waves - _IDLE_SM_REFUND * (waves - busy_waves)
    once = _LAST_TILE_CLOCKS * tiling.m * tiling.n + (tiling.cluster - 1) * _CLUSTER_CLOCKS
    clocks: NDArray[np.float64] = paid_waves * tile + once
    return clocks


def _segments(tiling: Tiling, problem: LinearProblem) -> int:
    return tiling.n // (tiling.segment(problem) or tiling.n)


def _streamed_stage_clocks(tiling: Tiling, problem: LinearProblem) -> float:
    multiplying = tiling.m * tiling.n * GROUP / _MULTIPLY_ADDS_PER_CLOCK + _HANDOVER_CLOCKS
    multiplying += _STREAMED_SEGMENT_CLOCKS * _segments(tiling, problem)
    if tiling.consumers == 1:
        multiplying += tiling.n  # the tensor cores are idle while the only consumer accumulates
    stage = max(multiplying, (tiling.m + tiling.n) * GROUP / _STREAMED_BYTES_PER_CLOCK)
    return stage * (1 - _CLUSTER_GAIN) if tiling.cluster > 1 else stage


def _stage_clocks(
    tiling: Tiling, rows: NDArray[np.int_], busy_share: NDArray[np.float64], problem: LinearProblem
) -> NDArray[np.float64]:
    """`busy_share` is the share of the SMs that have work, on average."""
    m = tiling.m
    n = tiling.n
    multiplying = m * n * GROUP / _MULTIPLY_ADDS_PER_CLOCK + _SEGMENT_CLOCKS * _segments(tiling, problem)
    if tiling.consumers == 1 and n > 128:
        multiplying += _LONE_CONSUMER_CLOCKS * n
    elif tiling.consumers == 3 and n > 64:
        multiplying += _THREE_CONSUMERS_CLOCKS * n
    receiving = (m + n) * GROUP / _SM_BYTES_PER_CLOCK
    # Neighbours go down a column of tiles. So the more row tiles, the more of them share w, and the fewer x.
    sharing_w = np.minimum(np.ceil(rows / m), _NEIGHBOURS)
    rows_from_l2 = m * sharing_w / _NEIGHBOURS
    if tiling.cluster == 1:
        rows_from_l2 += _UNSHARED_W_COST * n / sharing_w
    crowding = np.minimum(np.minimum(rows, MAX_BAND_ROWS) * problem.k * _CROWDING_PER_BYTE, _MAX_CROWDING)
    rows_from_l2 += crowding * (m + n / tiling.cluster)
    reading_l2 = rows_from_l2 * GROUP / _L2_BYTES_PER_CLOCK * busy_share
    # The slowest of the three sets the pace, and those that come close to it slow it further.
    stage: NDArray[np.float64] = (multiplying**4 + receiving**4 + reading_l2**4) ** 0.25
    return stage
