"""A linear layer's share of the LoRA adapters that are on the device."""

import math
from dataclasses import replace
from typing import Protocol

import torch

from eightfold.checkpoint.adapter import Adapter, plain_name
from eightfold.checkpoint.shard import Shard
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Stage
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.lora.op import LORA_EXPAND, LORA_SHRINK, RANK_UNIT, LoraProblem, lora_bucket


class LoraWeights(Protocol):
    """A layer's room for adapters: one slot for each adapter of a step."""

    shards: dict[str, Shard]  # of each module's weight, by `plain_name`
    size: int  # bytes

    def load(self, device: torch.device) -> None: ...

    def write(self, slot: int, adapter: Adapter) -> None: ...


class LoraTarget(Protocol):
    """A layer that adapters may change."""

    def add_lora(self, slots: int, rank: int) -> LoraWeights: ...


class LinearLora:
    """A GPU holds the columns of A and the rows of B that match its shard, so LoRA adds no collective."""

    def __init__(self, modules: dict[str, list[Shard]], dtype: torch.dtype, slots: int, rank: int) -> None:
        self.shards = {plain_name(name): shards[0] for name, shards in modules.items()}
        self._rows = {plain_name(name): [shard.rows for shard in shards] for name, shards in modules.items()}
        widths = tuple(sum(map(len, rows)) for rows in self._rows.values())
        k = len(next(iter(self.shards.values())).columns)
        padded_rank = cdiv(rank, RANK_UNIT) * RANK_UNIT
        self._problem = LoraProblem(dtype=dtype, k=k, widths=widths, rank=padded_rank, slots=slots)
        self._a_shape = slots, len(widths) * padded_rank, k
        self._b_shape = slots, sum(widths), padded_rank
        self.size = (math.prod(self._a_shape) + math.prod(self._b_shape)) * dtype.itemsize

    def load(self, device: torch.device) -> None:
        self._a = torch.zeros(self._a_shape, dtype=self._problem.dtype, device=device)
        self._b = torch.zeros(self._b_shape, dtype=self._problem.dtype, device=device)

    def write(self, slot: int, adapter: Adapter) -> None:
        """The copies queue behind the steps that still read the slot, so the host need not wait for those."""
        a_parts = self._a[slot].zero_().chunk(len(self.shards))
        b_parts = self._b[slot].zero_().split(self._problem.widths)
        for (name, shard), a, b in zip(self.shards.items(), a_parts, b_parts, strict=True):
            factors = adapter.modules.get(name)
            if factors is None:
                continue
            rank = len(factors.a)
            a[:rank].copy_(factors.a[:, shard.columns.start : shard.columns.stop], non_blocking=True)
            own_rows = self._rows[name]
            for rows, part in zip(own_rows, b.split([len(rows) for rows in own_rows]), strict=True):
                part[:, :rank].copy_(factors.b[rows.start : rows.stop], non_blocking=True)

    def shrink(self, bucket: Bucket, source: str) -> Stage:
        problem = self._problem_in(bucket)
        depth = problem.depth
        return Stage(
            LORA_SHRINK,
            problem,
            inputs=(source, "step"),
            outputs=("shrunk",),
            arguments=lambda x, step: (x, self._a, step.adapters, depth),
        )

    def expand(self, bucket: Bucket, result: str) -> Stage:
        """Adds the adapters' product to the GEMM's `result`."""
        return Stage(
            LORA_EXPAND,
            self._problem_in(bucket),
            inputs=(result, "shrunk", "step"),
            outputs=(result,),
            arguments=lambda y, shrunk, step: (y, shrunk, self._b, step.adapters, self._problem.widths),
        )

    def _problem_in(self, bucket: Bucket) -> LoraProblem:
        return replace(self._problem, tokens=lora_bucket(bucket.low))
