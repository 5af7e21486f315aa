"""The rule that gives the weight-streaming GEMM a tiling for every shape: the cheapest under a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, cdiv, next_power_of_two
from eightfold.kernels.gemm.op import LinearProblem

_MOST_STAGES = 16
_EXPERTS_ROOM = 88 * 1024
_GRAIN = 128  # in which shared memory is handed out
_RESERVED_BYTES = 1024  # of shared memory, for each block


class Form(NamedTuple):
    """What one binary does. The names are those of the kernel's macros."""

    fp8_x: bool = False
    norm: bool = False
    gated: bool = False
    experts: int = 0  # the most that a call may have, or 0 for one weight


@dataclass(frozen=True)
class Tiling:
    """The names are those of the kernel's macros."""

    tokens: int
    rows: int
    splits: int = 1
    depth: int = 1
    stages: int = 0

    def columns(self, form: Form) -> int:
        return self.tokens * (1 if form.fp8_x else 2)

    def shared_memory(self, form: Form) -> int:
        columns, slabs = self.columns(form), cdiv(self.rows, 64)
        stage = self.depth * ((self.rows + columns) * GROUP + 4 * columns) + 4 * 32 + 16
        sums = 4 * self.tokens * (64 * slabs + 8) if form.experts else 0
        last_slab_ends = ((self.stages - 1) * self.rows + 64 * slabs) * self.depth * GROUP
        return max(self.stages * stage + sums, last_slab_ends)

    def filling(self, device: Device, form: Form) -> "Tiling":
        """With as many stages as fit in half an SM. Experts cannot start early, and need fewer."""
        deeper = (replace(self, stages=stages) for stages in range(_MOST_STAGES, 0, -1))
        room = _EXPERTS_ROOM if form.experts else _half_an_sm(device) - _GRAIN
        return next(tiling for tiling in deeper if tiling.shared_memory(form) <= room)

    def claim(self, device: Device, form: Form) -> int:
        """The shared memory to launch with.

        Blocks that start early go wherever there is room, so some SMs get two and others none. A layer's
        longest launch claims just too much for that, and those after it inherit its even spread.
        """
        # Under LoRA, gate and up are not gated here. Nothing else after a norm is so wide.
        longest = form.gated or (form.norm and self.splits == 1 and self.rows > 160)
        return _half_an_sm(device) + _GRAIN if longest else self.shared_memory(form)


def _half_an_sm(device: Device) -> int:
    return (device.shared_memory - _RESERVED_BYTES) // 2


def ranked(problem: LinearProblem, device: Device, form: Form) -> list[Tiling]:
    offers = dict.fromkeys(tiling.filling(device, form) for tiling in _candidates(problem, device, form))
    return sorted(offers, key=lambda tiling: _nanoseconds(tiling, problem, device, form))


def _candidates(problem: LinearProblem, device: Device, form: Form) -> Iterator[Tiling]:
    # Real routing is uneven, and an expert with more tokens than a tile takes has its weight read again.
    most_tokens = min(problem.tokens.high or 16, 16) if form.experts else problem.rows
    tokens = max(next_power_of_two(most_tokens), 8 if form.fp8_x else 4)
    most_rows = 64 if tokens > 64 else 128 if tokens > 32 or form.experts else 192  # for want of registers
    largest_stage = (26 if form.experts else 28) * 1024  # so that three fit at least
    steps, unit = problem.k // GROUP, 16 if form.gated else 8
    for splits in (1,) if form.experts else (1, 2, 4, 8):
        at_once = device.sm_count // splits
        fewest_waves = cdiv(problem.matrices * problem.n, most_rows * at_once)
        for waves in range(fewest_waves, fewest_waves + (1 if form.gated else 2)) if splits <= steps else ():
            tiles = max(waves * at_once // problem.matrices, cdiv(problem.n, most_rows))
            rows = cdiv(problem.n, tiles * unit) * unit
            tiling = Tiling(tokens, rows, splits)
            height = (rows + tiling.columns(form)) * GROUP
            depths = [
                depth for depth in (2, 4) if depth * height <= largest_stage and steps % (depth * splits) == 0
            ]
            yield replace(tiling, depth=max(depths, default=1))


def _nanoseconds(tiling: Tiling, problem: LinearProblem, device: Device, form: Form) -> float:
    """Fitted on an H100. It only ranks, so what every tiling costs is left out."""
    blocks = problem.matrices * cdiv(problem.n, tiling.rows) * tiling.splits
    waves, steps = cdiv(blocks, device.sm_count), cdiv(problem.k // GROUP, tiling.splits)
    multiplying = cdiv(tiling.rows, 64) * (12 + 3.4 * tiling.columns(form)) + 100 / tiling.depth
    converting = 0 if form.fp8_x else 60 + 25 * tiling.tokens
    work = steps * max(multiplying, converting) * (0.2 + 0.8 * waves)
    memory = problem.matrices * problem.n * problem.k / 3150
    adding_splits = 0.23 * tiling.tokens * tiling.rows * waves if tiling.splits > 1 else 0
    return math.cbrt(memory**3 + work**3) + adding_splits
