"""Chooses the tiling of `w4a16_gemm.cu`."""

from typing import NamedTuple

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.gemm.four_bit.macros import table_bytes
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.tiles import ALLOCATION_UNIT, half_an_sm
from eightfold.kernels.moe.op import GroupedProblem

_WARPS = 8
_STEP_BYTES = 64  # of one weight row
_MOST_TOKENS = 32
_STAGES = 3  # more would take L1's room, which x and the scales need
# A block's weight rows, smallest first: those of one warp, and how many warps have different ones.
_BLOCK_SHAPES = ((16, 1), (32, 1), (48, 1), (32, 2), (48, 2), (32, 4), (48, 4))


class Tiling(NamedTuple):
    tokens: int  # in a tile
    warp_rows: int
    row_warps: int
    row_tiles: int  # the thread blocks that share one weight's rows
    stages: int
    shared_memory: int
    blocks_per_sm: int  # that the registers must allow
    warps: int = _WARPS
    late_start: int = 0


def choose_tiling(problem: LinearProblem, device: Device, gated: bool, norm: bool) -> Tiling:
    tokens = min(max(next_power_of_two(problem.rows), 4), _MOST_TOKENS)
    warp_rows, row_warps, row_tiles = _share_rows(problem, device, tokens)
    blocks_per_sm = 2 if tokens <= 8 else 1
    stage_bytes = _WARPS * warp_rows * _STEP_BYTES
    if device.overlaps_launches and problem.constant_weight and blocks_per_sm == 2:
        shared_memory = _share_of_sm(problem, device, is_fused=gated or norm)
        stages = (shared_memory - table_bytes(problem)) // stage_bytes
    else:
        stages = min((device.shared_memory - table_bytes(problem)) // stage_bytes, _STAGES)
        # For each token: every warp's sums with their padding, its sum of squares, and the output row.
        sums_bytes = 4 * max(tokens, 8) * (_WARPS * (warp_rows + 5) + 1)
        shared_memory = max(table_bytes(problem) + stages * stage_bytes, sums_bytes)
    return Tiling(tokens, warp_rows, row_warps, row_tiles, stages, shared_memory, blocks_per_sm)


def _share_rows(problem: LinearProblem, device: Device, tokens: int) -> tuple[int, int, int]:
    """Cuts the weight into as few whole waves of blocks as the registers allow."""
    shapes = [shape for shape in _BLOCK_SHAPES if tokens < _MOST_TOKENS or shape[0] <= 32]
    most_rows = max(warp_rows * row_warps for warp_rows, row_warps in shapes)
    token_tiles = problem.matrices * cdiv(problem.rows, tokens)
    waves = cdiv(token_tiles * cdiv(problem.n, most_rows), device.sm_count)
    row_tiles = min(waves * device.sm_count // token_tiles, cdiv(problem.n, 16))
    warp_rows, row_warps = next(shape for shape in shapes if shape[0] * shape[1] * row_tiles >= problem.n)
    return warp_rows, row_warps, row_tiles


def _share_of_sm(problem: LinearProblem, device: Device, is_fused: bool) -> int:
    """About half an SM, so that the next launch can fill its rings while this one runs.

    Blocks that start early go wherever there is room, and two on one SM would take twice as long. So every
    other GEMM of a layer takes just over half. It then has one block on each SM, and leaves room for one.
    """
    is_over_half = is_fused if isinstance(problem, GroupedProblem) else not is_fused
    return half_an_sm(device) + (ALLOCATION_UNIT if is_over_half else -ALLOCATION_UNIT)
