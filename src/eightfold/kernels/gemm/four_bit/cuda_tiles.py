"""Chooses the tiling of `w4a16_gemm.cu`."""

from typing import NamedTuple

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.occupancy import half_an_sm
from eightfold.kernels.gemm.four_bit.macros import table_bytes
from eightfold.kernels.gemm.op import LinearProblem

_WARPS = 8
_STEP_BYTES = 64  # of one weight row
_MOST_TOKENS = 32
_STAGES = 3  # more would take L1's room, which x and the scales need
# A block's weight rows, smallest first: those of one warp, and how many warps have different ones.
_BLOCK_SHAPES = ((16, 1), (32, 1), (48, 1), (32, 2), (48, 2), (32, 4), (48, 4))
# A block with more bytes of codes than this gets twice the warps. With fewer, the extra warps gain nothing.
_BYTES_FOR_TWICE_THE_WARPS = 160 * 1024
_BYTES_FOR_TWO_BLOCKS = 256 * 1024  # if twice the warps do not fit in one block's shared memory
_MAX_WARP_ROWS_IN_WIDEST_TILE = 32  # more sums would not fit in the registers
_SUMS_PADDING = 4  # against bank conflicts


class RowSplit(NamedTuple):
    """How a weight's rows are shared out."""

    per_warp: int
    warps: int  # of a block, that have different rows
    tiles: int  # the thread blocks that share the weight


class Tiling(NamedTuple):
    tokens: int  # in a tile
    rows: RowSplit
    warps: int
    stages: int
    shared_memory: int
    blocks_per_sm: int  # that the registers must allow


def choose_tiling(problem: LinearProblem, device: Device) -> Tiling:
    tokens = min(max(next_power_of_two(problem.rows), 4), _MOST_TOKENS)
    if device.overlaps_launches and problem.constant_weight and tokens <= 8:
        return _with_deep_rings(problem, device, tokens)
    rows = _share_rows(problem, device, tokens)
    stage_bytes = _stage_bytes(rows, _WARPS)
    stages = min((device.shared_memory - table_bytes(problem)) // stage_bytes, _STAGES)
    words_per_warp = rows.per_warp + _SUMS_PADDING + 1  # the last is its sum of squares
    words_per_token = _WARPS * words_per_warp + 1  # the last is its output row
    sums_bytes = 4 * max(tokens, 8) * words_per_token
    shared_memory = max(table_bytes(problem) + stages * stage_bytes, sums_bytes)
    return Tiling(tokens, rows, _WARPS, stages, shared_memory, blocks_per_sm=2 if tokens <= 8 else 1)


def _with_deep_rings(problem: LinearProblem, device: Device, tokens: int) -> Tiling:
    """The rings take half an SM. A block fills them while it waits for the kernels before it."""
    rows = _share_rows(problem, device, tokens)
    ring_bytes = half_an_sm(device) - table_bytes(problem)
    block_bytes = cdiv(problem.n, rows.tiles) * problem.k // 2
    is_one_wave = problem.matrices * rows.tiles <= device.sm_count
    warps = _WARPS
    if is_one_wave and block_bytes > _BYTES_FOR_TWICE_THE_WARPS:
        if ring_bytes >= 2 * _stage_bytes(rows, 2 * _WARPS):
            warps = 2 * _WARPS
        elif block_bytes > _BYTES_FOR_TWO_BLOCKS:
            rows = _share_rows(problem, device, tokens, least_waves=2)
    stages = ring_bytes // _stage_bytes(rows, warps)
    blocks_per_sm = 2 if warps == _WARPS else 1
    return Tiling(tokens, rows, warps, stages, half_an_sm(device), blocks_per_sm)


def _stage_bytes(rows: RowSplit, warps: int) -> int:
    return warps * rows.per_warp * _STEP_BYTES


def _share_rows(problem: LinearProblem, device: Device, tokens: int, least_waves: int = 1) -> RowSplit:
    """Cuts the weight into as few whole waves of blocks as the registers allow."""
    shapes = list(_BLOCK_SHAPES)
    if tokens == _MOST_TOKENS:
        shapes = [(rows, warps) for rows, warps in shapes if rows <= _MAX_WARP_ROWS_IN_WIDEST_TILE]
    most_rows = max(per_warp * warps for per_warp, warps in shapes)
    token_tiles = problem.matrices * cdiv(problem.rows, tokens)
    waves = max(cdiv(token_tiles * cdiv(problem.n, most_rows), device.sm_count), least_waves)
    tiles = min(waves * device.sm_count // token_tiles, cdiv(problem.n, 16))
    choices = (RowSplit(per_warp, warps, tiles) for per_warp, warps in shapes)
    return next(rows for rows in choices if rows.per_warp * rows.warps * tiles >= problem.n)
