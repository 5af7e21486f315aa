"""A layer's share of the adapters that are on the device."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from eightfold.checkpoint.adapter import Adapter, plain_name
from eightfold.checkpoint.shard import Shard
from eightfold.dispatch import Binding, Bucket, Op, Plan
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.lora.op import (
    LORA_SHRINK,
    NORM_LORA_SHRINK,
    RANK_UNIT,
    LoraProblem,
    Shrunk,
    lora_bucket,
)


class Slots(Protocol):
    """A layer's room for adapters."""

    shards: dict[str, Shard]  # of each module's weight, by `plain_name`
    size: int  # bytes

    def load(self, device: torch.device) -> None: ...

    def write(self, slot: int, adapter: Adapter) -> None: ...


class Adaptable(Protocol):
    def adapt(self, slots: int, rank: int) -> Slots: ...


class Lora:
    """`adapters` is int32 [tokens]: each row's slot, or -1.

    A rank has the columns of A and the rows of B that it has of the weight, so LoRA adds no collective.
    """

    def __init__(
        self, modules: dict[str, Shard], dtype: torch.dtype, slots: int, rank: int, expand: Op
    ) -> None:
        self.shards = {plain_name(name): shard for name, shard in modules.items()}
        widths, (k, *_) = zip(*(shard.shape for shard in modules.values()), strict=True)
        rank = cdiv(rank, RANK_UNIT) * RANK_UNIT
        self._problem = LoraProblem(dtype=dtype, k=k, widths=widths, rank=rank, slots=slots)
        self._sizes = (slots, self._problem.ranks, k), (slots, sum(widths), rank)
        self.size = sum(torch.Size(size).numel() for size in self._sizes) * dtype.itemsize
        self._expand = expand
        self._bindings: dict[Bucket, tuple[LoraProblem, Binding, Binding]] = {}

    def bind(self, plan: Plan, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            problem = replace(self._problem, tokens=lora_bucket(bucket.low))
            self._bindings[bucket] = (
                problem,
                plan.bind(LORA_SHRINK, problem),
                plan.bind(self._expand, problem),
            )

    def bind_with_norm(self, plan: Plan, bucket: Bucket) -> bool:
        """Whether a kernel serves. `shrink` then takes the norm's arguments in place of its result."""
        problem = replace(self._problem, tokens=lora_bucket(bucket.low), normed=True)
        if shrink := plan.bind_fusion(NORM_LORA_SHRINK, problem):
            self._bindings[bucket] = problem, shrink, plan.bind(self._expand, problem)
        return shrink is not None

    def load(self, device: torch.device) -> None:
        self._a, self._b = (
            torch.zeros(size, dtype=self._problem.dtype, device=device) for size in self._sizes
        )

    def write(self, slot: int, adapter: Adapter) -> None:
        """Queued behind the steps that still read the slot, so the host need not wait for them."""
        a_parts, b_parts = self._a[slot].zero_().chunk(len(self.shards)), self._b[slot].zero_()
        for (name, shard), a, b in zip(
            self.shards.items(), a_parts, b_parts.split(self._problem.widths), strict=True
        ):
            if factors := adapter.modules.get(name):
                a[: len(factors.a)].copy_(
                    factors.a[:, shard.columns.start : shard.columns.stop], non_blocking=True
                )
                b[:, : len(factors.a)].copy_(factors.b[shard.rows.start : shard.rows.stop], non_blocking=True)

    def shrink(self, inputs: tuple[Any, ...], bucket: Bucket, adapters: Tensor | None) -> Shrunk:
        problem, shrink, _ = self._bindings[bucket]
        shrunk: Shrunk = shrink.run(*inputs, self._a, adapters, problem.depth)
        return shrunk

    def expand(self, y: Tensor, shrunk: Shrunk, bucket: Bucket, adapters: Tensor | None) -> Tensor:
        problem, _, expand = self._bindings[bucket]
        out: Tensor = expand.run(y, shrunk, self._b, adapters, problem.widths)
        return out
