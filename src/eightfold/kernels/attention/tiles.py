"""The rule that gives the attention kernels a tiling for every shape and GPU."""

from typing import NamedTuple

import torch

from eightfold.dispatch import Device
from eightfold.kernels.arrivals import COUNTERS
from eightfold.kernels.attention import AttentionProblem
from eightfold.kernels.fp8 import cdiv, next_power_of_two

_MOST_SPLITS = 32


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def shrunk_to_fit(self, row_bytes: int, device: Device) -> "Tile":
        """Gives up depth, then keys, then rows, until q and the staged keys and values fit."""
        rows, keys, warps, stages = self
        while (rows + keys * stages) * row_bytes > device.shared_memory:
            if stages > 2:
                stages -= 1
            elif keys > 16 and (keys * 2 > rows or rows <= 16):
                keys //= 2
            elif rows > 16:
                rows, warps = rows // 2, 4
            else:
                return Tile(rows, keys, warps, 1)
        return Tile(rows, keys, warps, stages)


def padded(size: int) -> int:
    return max(next_power_of_two(size), 16)


def choose_tiles(problem: AttentionProblem, device: Device) -> tuple[Tile, Tile]:
    """The prefill tile and the decode tile."""
    row_bytes = (padded(problem.head_size) + padded(problem.value_size)) * problem.dtype.itemsize
    decode_rows = min(padded(problem.heads // problem.kv_heads), 64)
    if problem.dtype == torch.float32 or device.capability == 75:
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        prefill, decode = (Tile(8 if problem.latent else rows, 16, 4, 1) for rows in (32, 16))
    elif problem.latent:
        prefill, decode = Tile(64, 32, 8, 3), Tile(decode_rows, 32, 8, 3)
    else:
        prefill, decode = Tile(128 if row_bytes <= 512 else 64, 64, 8, 3), Tile(decode_rows, 64, 4, 3)
    return prefill.shrunk_to_fit(row_bytes, device), decode.shrunk_to_fit(row_bytes, device)


def count_splits(problem: AttentionProblem, device: Device, tile: Tile, sequences: int, teams: int) -> int:
    """Enough to give every SM a few programs. A mixed step is padded, so assume that few decode."""
    if sequences * teams > COUNTERS:
        return 1
    decoding = sequences if problem.decode_only else min(sequences, 16)
    return min(cdiv(device.sm_count * 8 // tile.warps, decoding * teams), _MOST_SPLITS)
