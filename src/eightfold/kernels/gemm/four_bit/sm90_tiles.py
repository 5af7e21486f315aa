"""Chooses the tiling of Hopper's 4-bit GEMM. The sizes here mirror `sm90_w4a16_layout.cuh`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.gemm.four_bit.macros import table_bytes
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.moe.op import GroupedProblem

_MAX_STAGES = 12
_PIECE_BYTES = 16  # of a row's scales, in a slot
_UNALIGNED_ROW_BYTES = 48  # in a slot
_BARRIER_BYTES = 2 * 8  # in each stage: its "full" and "empty" barriers
_SUMS_BYTES = 4 * (64 + 4)  # for each token of a chunk, in each consumer
_CHUNK_TOKENS = 32
_LEAST_TOKENS = 8
_MOST_DOUBLED_TOKENS = 16  # beyond that, x would take too much of the ring
_WIDE_TOKENS = 256
_MAX_SPLITS = 8
_MAX_CONSUMERS = 3

# The cost model's terms, fitted on an H200. A step is 128 along K.
_LEAST_NS_PER_STEP = 500  # one warp's latency
_NS_PER_CONSUMER = 170  # in each step
_NS_PER_CONSUMER_TOKEN = 1.7
_NS_PER_TILE = 2500
_NS_PER_SPLIT_SUM = 5  # for each token, consumer and split


def has_aligned_scales(problem: LinearProblem) -> bool:
    return problem.k // problem.format.group * problem.scale_dtype.itemsize % _PIECE_BYTES == 0


@dataclass(frozen=True)
class Tiling:
    tokens: int  # in a tile
    consumers: int  # warpgroups, with 64 weight rows each
    splits: int = 1  # thread blocks that split K
    stages: int = 0

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def is_wide(self) -> bool:
        return self.tokens == _WIDE_TOKENS

    def narrow_tokens(self, problem: LinearProblem) -> int:
        """Tiles with at most this many tokens use a narrower wgmma. It equals `tokens` if there is none."""
        half = self.tokens // 2
        return half if self.is_wide or half >= max(problem.rows, _LEAST_TOKENS) else self.tokens

    @property
    def step(self) -> int:
        """The columns of K in a stage."""
        return 64 if self.is_wide else 128

    @property
    def producer_warps(self) -> int:
        """Two have work. For wide tiles there are four, which give the consumers their registers."""
        return 4 if self.is_wide else 2

    def slots(self, problem: LinearProblem) -> int:
        """The most slots of scales that the stages in the ring can need at once. Each tile starts a slot."""
        slot_steps = _PIECE_BYTES // problem.scale_dtype.itemsize * problem.format.group // self.step
        steps = cdiv(problem.k, self.step)
        starts_slot = [index % steps % slot_steps == 0 for index in range(steps + self.stages)]
        return 1 + max(sum(starts_slot[first + 1 : first + self.stages]) for first in range(steps))

    def shared_memory(self, problem: LinearProblem) -> int:
        stage = self.step * (2 * self.tokens + self.rows // 2)
        slot_row = _PIECE_BYTES if has_aligned_scales(problem) else _UNALIGNED_ROW_BYTES
        if problem.zero_points:
            slot_row += _UNALIGNED_ROW_BYTES
        rings = self.stages * (stage + _BARRIER_BYTES) + self.slots(problem) * self.rows * slot_row
        if self.splits > 1:
            return table_bytes(problem) + rings
        return table_bytes(problem) + rings + self.consumers * min(self.tokens, _CHUNK_TOKENS) * _SUMS_BYTES

    def with_max_stages(self, problem: LinearProblem, device: Device) -> "Tiling":
        deeper = (replace(self, stages=stages) for stages in range(_MAX_STAGES, 1, -1))
        return next(tiling for tiling in deeper if tiling.shared_memory(problem) <= device.shared_memory)


def ranked(problem: LinearProblem, device: Device) -> list[Tiling]:
    """The candidate tilings, fastest first."""
    tilings = (tiling.with_max_stages(problem, device) for tiling in _candidates(problem, device))
    return sorted(tilings, key=lambda tiling: _nanoseconds(tiling, problem, device))


def _candidates(problem: LinearProblem, device: Device) -> Iterator[Tiling]:
    all_tokens = max(next_power_of_two(problem.rows), _LEAST_TOKENS)
    if all_tokens >= _WIDE_TOKENS:
        yield Tiling(_WIDE_TOKENS, consumers=2)
        if problem.tokens.high is None:  # the bucket's longest steps take most of its time
            return
    is_grouped = isinstance(problem, GroupedProblem)
    most_splits = 1 if is_grouped else min(cdiv(problem.k, 256), _MAX_SPLITS)
    widths = {min(all_tokens, 64), min(all_tokens, 128)}
    if is_grouped and all_tokens <= _MOST_DOUBLED_TOKENS:
        # A popular expert then needs no second tile, and the others are multiplied at half the width.
        widths.add(2 * all_tokens)
    for tokens in sorted(widths, reverse=True):  # of two with the same cost, the first is chosen
        for consumers in range(1, _MAX_CONSUMERS + 1):
            for splits in range(1, most_splits + 1):
                tiling = Tiling(tokens, consumers, splits)
                if splits == 1 or _waves(tiling, problem, device) == 1:
                    yield tiling


def _waves(tiling: Tiling, problem: LinearProblem, device: Device) -> int:
    tiles = problem.matrices * cdiv(problem.rows, tiling.tokens) * cdiv(problem.n, tiling.rows)
    # A cluster must fit in one GPC (a group of SMs), so those of more than two leave some SMs idle.
    usable_sms = device.sm_count * 7 // 8 if tiling.splits > 2 else device.sm_count
    return cdiv(tiles * tiling.splits, max(usable_sms, 1))


def _nanoseconds(tiling: Tiling, problem: LinearProblem, device: Device) -> float:
    has_spare_width = tiling.narrow_tokens(problem) >= problem.rows
    width = tiling.narrow_tokens(problem) if has_spare_width else tiling.tokens
    multiplying = tiling.consumers * (_NS_PER_CONSUMER + _NS_PER_CONSUMER_TOKEN * width)
    steps = cdiv(problem.k, 128 * tiling.splits)
    tile = _NS_PER_TILE + steps * max(multiplying, _LEAST_NS_PER_STEP)
    if tiling.splits > 1:
        tile += _NS_PER_SPLIT_SUM * tiling.tokens * tiling.consumers * tiling.splits
    return tile * _waves(tiling, problem, device)
