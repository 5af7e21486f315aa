"""How the sampling kernels cut up a row of logits.

A *group* is a run of tokens whose largest logit is stored, so that a later pass can skip the whole run.
A *tile* is the groups that a program loads at once.
"""

from dataclasses import dataclass

from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two

_SMALLEST_GROUP = 32


@dataclass(frozen=True)
class Tiling:
    """`benchmarks/sampling.py` times other values."""

    max_groups: int = 2048  # in a row. One program holds all their maxima in registers
    tile: int = 4096  # tokens
    warps: int = 8
    registers: int = 80  # for a thread. Left alone, ptxas takes so many that an SM holds only one program
    programs_per_sm: int = 16  # enough that the last wave of programs is a small part of a launch
    shared_rounds: int = 6  # rounds of `sample` that get a launch. Later ones run in one program for each row


class RowTiles:
    """A tiling applied to one vocabulary."""

    def __init__(self, width: int, device: Device, tiling: Tiling) -> None:
        group = max(next_power_of_two(cdiv(width, tiling.max_groups)), _SMALLEST_GROUP)
        self.padded_groups = next_power_of_two(cdiv(width, group))
        tile_groups = min(max(tiling.tile // group, 1), self.padded_groups)
        self._tiles = cdiv(width, tile_groups * group)
        self.padded_tiles = self.padded_groups // tile_groups
        self._programs = tiling.programs_per_sm * device.sm_count
        self.options: dict[str, object] = {
            "WIDTH": width,
            "GROUP": group,
            "TILE_GROUPS": tile_groups,
            "PADDED_GROUPS": self.padded_groups,
            "num_warps": tiling.warps,
            "num_stages": 1,
        }
        if device.vendor == "nvidia":
            self.options["maxnreg"] = tiling.registers

    def splits(self, rows: int) -> int:
        """How many programs share a row."""
        return min(cdiv(self._programs, rows), self._tiles)
