"""Chooses the weight-streaming GEMM's tiling for any shape: the cheapest under a cost model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv, next_power_of_two
from eightfold.kernels.common.occupancy import ALLOCATION_UNIT, half_an_sm, padding_to_own_an_sm
from eightfold.kernels.gemm.op import LinearProblem

_MAX_STAGES = 16
_MOE_SHARED_MEMORY = 88 * 1024
_WEIGHT_SCALE_BYTES = 4 * 32  # in each pipeline stage: room for 32 float32 scales
_BARRIER_BYTES = 2 * 8  # in each pipeline stage: its "full" and "empty" barriers
_TALL_TILE_ROWS = 160  # of the GEMMs after a norm, only gate and up has tiles of more weight rows

# How launches overlap, measured on an H100 in whole layers
_LEAD_BYTES = 150 * 1024  # an SM reads this in about 6 us, in which the next launch starts and fills its ring
_SHORT_TILE_BYTES = 48 * 1024  # a launch with no more than this in each tile is over too soon to give a lead
_PAUSE_NS_PER_ROW = 3.52  # of 128 bytes; an SM's share of the memory's bandwidth reads a row in 5.2 ns
_MOSTLY_EARLY_BYTES = 96 * 1024  # about a ring

# The cost model's terms, fitted on an H100. A step is 128 along K, and a slab is 64 weight rows.
_NS_PER_SLAB = 12  # to multiply, in each step
_NS_PER_SLAB_COLUMN = 3.4  # more, for each of wgmma's columns
_NS_PER_STAGE = 100
_NS_TO_CONVERT = 60  # bfloat16 x to e4m3, in each step
_NS_TO_CONVERT_PER_TOKEN = 25
_NS_PER_SPLIT_SUM = 0.23  # to add one output element's parts, where K is split
_MEMORY_BYTES_PER_NS = 3150


class Form(NamedTuple):
    """A variant of the kernel. The field names are those of the kernel's macros."""

    fp8_x: bool = False
    norm: bool = False
    gated: bool = False
    experts: int = 0  # the maximum for a call, or 0 for a dense GEMM
    early_routes: bool = False


class Pacing(NamedTuple):
    """How a launch shares the memory's bandwidth with the launches before and after it."""

    lead_bytes: int  # the next launch starts when a tile has this many left to read, or at once if 0
    pause_ns: int  # between the loads that first fill the ring
    fetch_bytes: int  # what L2 fetches from memory at a time


@dataclass(frozen=True)
class Tiling:
    """The field names are those of the kernel's macros."""

    tokens: int  # tokens in a tile
    rows: int  # weight rows in a tile
    splits: int = 1  # thread blocks that split K
    depth: int = 1  # steps of 128 along K in one pipeline stage
    stages: int = 0

    def columns(self, form: Form) -> int:
        """wgmma's columns. A bfloat16 token is split into two e4m3 terms, which take a column each."""
        return self.tokens * (1 if form.fp8_x else 2)

    def shared_memory(self, form: Form) -> int:
        columns = self.columns(form)
        slabs = cdiv(self.rows, 64)
        stage = self.depth * ((self.rows + columns) * GROUP + 4 * columns)
        stage += _WEIGHT_SCALE_BYTES + _BARRIER_BYTES
        sums = 4 * self.tokens * (64 * slabs + 8) if form.experts else 0
        last_slab_ends = ((self.stages - 1) * self.rows + 64 * slabs) * self.depth * GROUP
        return max(self.stages * stage + sums, last_slab_ends)

    def with_max_stages(self, device: Device, form: Form) -> "Tiling":
        """As many stages as fit in half an SM, or fewer for a grouped GEMM that shares its SMs."""
        deeper = (replace(self, stages=stages) for stages in range(_MAX_STAGES, 0, -1))
        room = half_an_sm(device) - ALLOCATION_UNIT
        if form.experts and not self.is_spread(form):
            room = _MOE_SHARED_MEMORY
        return next(tiling for tiling in deeper if tiling.shared_memory(form) <= room)

    def is_spread(self, form: Form) -> bool:
        """Whether the launch must keep to one thread block on each SM.

        Thread blocks that start early go wherever there is room, so some SMs get two and others none. A
        layer's longest launch requests just over half an SM to prevent that, and the launches after it
        inherit its even spread.
        """
        if form.experts:
            return form.gated and self.tokens > 4  # with 4 tokens, two blocks on an SM are faster
        # With LoRA the gate and up GEMM is not gated, so it is recognized by its tall tiles.
        return form.gated or (form.norm and self.splits == 1 and self.rows > _TALL_TILE_ROWS)

    def launch_shared_memory(self, device: Device, form: Form) -> int:
        starts = 4 * (form.experts + 1) if form.experts else 0  # a grouped GEMM's ring leaves room for them
        needed = self.shared_memory(form) + starts
        return needed + padding_to_own_an_sm(needed, device) if self.is_spread(form) else needed

    def pacing(self, problem: LinearProblem, form: Form) -> Pacing:
        tile_bytes = self.rows * problem.k // self.splits
        # Only a constant weight can be loaded early. A grouped GEMM must always give a lead, because the
        # kernel after it may read the routes at once.
        gives_lead = form.experts or (problem.constant_weight and tile_bytes > _SHORT_TILE_BYTES)
        pause_ns = round(_PAUSE_NS_PER_ROW * self.rows * self.depth) if problem.constant_weight else 0
        # Wide fetches stream faster. But they double the first stage's bytes, which undoes the pauses.
        is_mostly_early = problem.constant_weight and self.tokens <= 4 and tile_bytes <= _MOSTLY_EARLY_BYTES
        return Pacing(_LEAD_BYTES if gives_lead else 0, pause_ns, 128 if is_mostly_early else 256)


def ranked(problem: LinearProblem, device: Device, form: Form) -> list[Tiling]:
    """The distinct candidate tilings, fastest first."""
    candidates = _candidates(problem, device, form)
    tilings = dict.fromkeys(tiling.with_max_stages(device, form) for tiling in candidates)
    return sorted(tilings, key=lambda tiling: _nanoseconds(tiling, problem, device, form))


def _candidates(problem: LinearProblem, device: Device, form: Form) -> Iterator[Tiling]:
    max_tokens = problem.rows
    if form.experts:
        # Real routing is uneven, and an expert with more tokens than a tile holds has its weight read again.
        max_tokens = min(problem.tokens.high or 16, 8 if problem.rows <= 4 else 16)
    tokens = max(next_power_of_two(max_tokens), 8 if form.fp8_x else 4)
    max_rows = _max_rows(tokens, form)
    largest_stage = (26 if form.experts else 28) * 1024  # so that at least three stages fit
    steps = cdiv(problem.k, GROUP)
    row_multiple = 16 if form.gated else 8
    split_counts = (1,) if form.experts else (1, 2, 4, 8)
    extra_waves = (0,) if form.gated else (0, 1)
    for splits in split_counts:
        tiles_per_wave = device.sm_count // splits
        fewest_waves = cdiv(problem.matrices * problem.n, max_rows * tiles_per_wave)
        if splits > steps:
            continue
        for extra in extra_waves:
            waves = fewest_waves + extra
            tiles = max(waves * tiles_per_wave // problem.matrices, cdiv(problem.n, max_rows))
            rows = cdiv(problem.n, tiles * row_multiple) * row_multiple
            tiling = Tiling(tokens, rows, splits)
            step_bytes = (rows + tiling.columns(form)) * GROUP
            depths = [
                depth
                for depth in (2, 4)
                if depth * step_bytes <= largest_stage and problem.k % (GROUP * depth * splits) == 0
            ]
            yield replace(tiling, depth=max(depths, default=1))


def _max_rows(tokens: int, form: Form) -> int:
    """The most weight rows in a tile that the registers allow."""
    if tokens > 64:
        return 64
    if tokens > 32 or form.experts:
        return 128
    return 192


def _nanoseconds(tiling: Tiling, problem: LinearProblem, device: Device, form: Form) -> float:
    """A cost model fitted on an H100. It only ranks tilings, so it omits the costs that they all share."""
    blocks = problem.matrices * cdiv(problem.n, tiling.rows) * tiling.splits
    waves = cdiv(blocks, device.sm_count)
    steps = cdiv(problem.k, GROUP * tiling.splits)
    per_slab = _NS_PER_SLAB + _NS_PER_SLAB_COLUMN * tiling.columns(form)
    multiplying = cdiv(tiling.rows, 64) * per_slab + _NS_PER_STAGE / tiling.depth
    converting = 0 if form.fp8_x else _NS_TO_CONVERT + _NS_TO_CONVERT_PER_TOKEN * tiling.tokens
    work = steps * max(multiplying, converting) * (0.2 + 0.8 * waves)
    memory = problem.matrices * problem.n * problem.k / _MEMORY_BYTES_PER_NS
    adding_splits = _NS_PER_SPLIT_SUM * tiling.tokens * tiling.rows * waves if tiling.splits > 1 else 0
    return math.cbrt(memory**3 + work**3) + adding_splits
