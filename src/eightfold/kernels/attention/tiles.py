"""Chooses the Triton attention kernels' tiles, for any shape and GPU."""

from typing import NamedTuple

import torch

from eightfold.dispatch import Device
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.common.arrivals import COUNTERS
from eightfold.kernels.common.fp8 import next_power_of_two

_MAX_SPLITS = 32
_WIDEST_USUAL_HEAD = 256


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    parts: int = 1  # in prefill, programs that each compute the scores, and sum one part of the values

    def shrunk_to_fit(self, row_bytes: int, device: Device) -> "Tile":
        """Reduces stages, then keys, then rows, until q and the staged keys and values fit."""
        rows, keys, warps, stages, _ = self
        # One of the stages goes to fetching page numbers.
        while (rows + keys * max(stages - 1, 2)) * row_bytes > device.shared_memory:
            if stages > 3:
                stages -= 1
            elif keys > 16 and (keys * 2 > rows or rows <= 16):
                keys //= 2
            elif rows > 16:
                rows = rows // 2
                warps = 4
            else:
                return Tile(rows, keys, warps, 1)
        return Tile(rows, keys, warps, stages)


def padded(size: int) -> int:
    return max(next_power_of_two(size), 16)


def choose_tiles(problem: AttentionProblem, device: Device) -> tuple[Tile, Tile]:
    """The prefill tile and the decode tile."""
    row_bytes = (padded(problem.head_size) + padded(problem.value_size)) * problem.dtype.itemsize
    decode_rows = min(padded(problem.heads // problem.kv_heads), 64)
    # With a window, heads this wide spill registers on the usual tiles.
    is_wide_window = bool(problem.window) and problem.head_size > 128
    if (
        device.capability == 90
        and problem.head_size == 2 * _WIDEST_USUAL_HEAD
        and problem.cache_dtype.itemsize == 2
    ):
        # wgmma needs 64 rows for each four warps, whose sums fit in registers only for half of the values.
        return Tile(128, 32, 8, 2, parts=2), Tile(16, 32, 8, 2)
    if problem.dtype == torch.float32 or device.capability == 75:
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        is_wide = problem.latent or is_wide_window or problem.head_size > _WIDEST_USUAL_HEAD
        prefill = Tile(8 if is_wide else 32, 16, 4, 1)
        decode = Tile(8 if is_wide else 16, 16, 4, 1)
    elif problem.latent:
        # With 64 rows Hopper can use wgmma. But they leave too little shared memory to widen an FP8 cache,
        # or for the operands that Blackwell keeps there.
        crowded = problem.fp8_cache or device.capability >= 100
        prefill = Tile(32, 64, 8, 3) if crowded else Tile(64, 64, 8, 2)
        decode = Tile(16, 32, 4, 5) if decode_rows == 16 else Tile(32, 64, 8, 3)
    elif problem.head_size > _WIDEST_USUAL_HEAD:
        # The float32 sums of so wide a head fit in registers only with few rows for each warp.
        prefill = Tile(32, 32, 8, 2)
        decode = Tile(16, 32, 8, 2)
    else:
        prefill = Tile(128, 64, 4, 3) if row_bytes <= 512 else Tile(64, 64, 8, 3)
        # Many small programs keep more loads in flight than a few whose warps wait for each other.
        decode = Tile(decode_rows, 64, 2 if decode_rows == 16 and not is_wide_window else 4, 3)
    return prefill.shrunk_to_fit(row_bytes, device), decode.shrunk_to_fit(row_bytes, device)


def count_splits(
    problem: AttentionProblem, device: Device, tile: Tile, sequences: int, head_groups: int
) -> int:
    """Enough KV splits to give every SM a few programs.

    A mixed step's sequence count includes padding, so this assumes that few of its sequences are decoding.
    """
    if sequences * head_groups > COUNTERS:
        return 1
    decoding = sequences if problem.decode_only else min(sequences, 16)
    splits = round(device.sm_count * 8 / tile.warps / (decoding * head_groups))
    return min(max(splits, 1), _MAX_SPLITS)
