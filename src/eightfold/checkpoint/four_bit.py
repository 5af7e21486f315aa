"""Cuts one rank's shard from a 4-bit module, in the layout that kernels read. No value changes.

With activation order, the columns of a scale group lie scattered. They are sorted by group here, and the
layer gathers its input to match. A shard of such a weight's columns has an uneven part of every group, so
each part is padded to whole runs of 16 columns.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.weight import InputOrder, LazyWeight
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.four_bit.codes import pack
from eightfold.kernels.gemm.weight import Weight, WeightFormat

_PADDED_GROUP = 16  # the narrowest group that the CUDA kernel takes
_ROW_MULTIPLE = 32  # and the multiple that it needs of a row's width


class FourBitModule(ABC):
    """One module's unsharded weight. Its methods return new tensors on the device, with N first."""

    format: WeightFormat  # here the last group of a row may be short
    group_index: Tensor | None = None  # with activation order: each column's group, as int64 on the host

    @abstractmethod
    def codes(self, shard: Shard) -> Tensor:
        """uint8, one code to a byte."""

    @abstractmethod
    def scales(self, rows: range) -> Tensor:
        """All groups' scales for these rows."""

    def zero_points(self, rows: range) -> Tensor | None:
        return None

    def global_scale(self) -> float:
        return 1.0

    def lazy(self, shard: Shard) -> LazyWeight:
        if self.group_index is None:
            layout = _in_stored_order(shard, self.format.group)
        else:
            layout = _sorted_by_group(shard, self.format.group, self.group_index)
        format = replace(self.format, block=(1, layout.group))

        def read() -> Weight:
            codes = self.codes(shard)
            device = codes.device
            if layout.order:
                codes = codes[:, layout.order.columns.to(device)]  # padding meets zeros, so any code will do
            groups = layout.stored_groups.to(device)
            scale = self.scales(shard.rows)[:, groups].contiguous()
            zero_points = self.zero_points(shard.rows)
            if zero_points is not None:
                zero_points = zero_points[:, groups].contiguous()
            global_scale = None
            if format.global_scale:
                global_scale = torch.full((len(codes), 1), self.global_scale(), device=device)
            return Weight(format, pack(codes), scale, zero_points, global_scale)

        k = layout.group * len(layout.stored_groups)
        return LazyWeight(len(shard.rows), k, format, read, weight_only=True, input_order=layout.order)


class _Columns(NamedTuple):
    """How a shard's columns are laid out."""

    group: int  # the width of its groups
    stored_groups: Tensor  # for each of them, the stored group whose scale it has
    order: InputOrder | None = None


def shard_group_size(shard: Shard, group: int) -> int:
    """The largest group of columns that divides the shard's width and never straddles two stored groups."""
    return math.gcd(group, shard.k, shard.columns.start, len(shard.columns))


def _in_stored_order(shard: Shard, stored_group: int) -> _Columns:
    group = shard_group_size(shard, stored_group)
    return _Columns(group, torch.arange(shard.columns.start, shard.columns.stop, group) // stored_group)


def _sorted_by_group(shard: Shard, stored_group: int, group_index: Tensor) -> _Columns:
    inputs = len(shard.columns)
    groups, by_group = group_index[shard.columns.start : shard.columns.stop].sort(stable=True)
    counts = groups.bincount(minlength=cdiv(shard.k, stored_group))
    if inputs == shard.k and (counts == stored_group).all():
        return _Columns(stored_group, torch.arange(len(counts)), InputOrder(by_group.int(), inputs))

    # The width allows for the most padding, so that it is the same on every rank and for every expert.
    width = cdiv(inputs + len(counts) * (_PADDED_GROUP - 1), _ROW_MULTIPLE) * _ROW_MULTIPLE
    padding = -counts % _PADDED_GROUP
    padding_before = padding.cumsum(0) - padding
    places = torch.arange(inputs) + padding_before[groups]
    columns = torch.full((width,), -1, dtype=torch.int32)
    columns[places] = by_group.int()
    stored_groups = torch.zeros(width // _PADDED_GROUP, dtype=torch.int64)
    stored_groups[places // _PADDED_GROUP] = groups
    return _Columns(_PADDED_GROUP, stored_groups, InputOrder(columns, inputs))
