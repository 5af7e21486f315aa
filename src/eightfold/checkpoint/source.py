"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets something lazy. Whatever headers can show is
checked then, so a wrong checkpoint, or one too large, is refused before a byte of it is read.

Sizes are always the whole tensor's. With `rows` or `columns` only those are read, and hold the values that
they would in the whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.weight import LazyWeight, Weight, alike, fuse
from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, dequantize, quantize
from eightfold.kernels.gemm.four_bit import coding
from eightfold.parallel import ALONE, Group

HEAD = "lm_head"
_AT_LOAD = GROUP, GROUP
_FINEST_4BIT_GROUP = 4  # with more scales than that, a weight is smaller in 16 bits


class WeightSource(ABC):
    def __init__(
        self, scheme: Scheme, device: Device, dtype: torch.dtype, quantize_at_load: bool, group: Group = ALONE
    ) -> None:
        self.scheme, self.device, self.dtype, self.group = scheme, device, dtype, group
        self._quantize_at_load = quantize_at_load
        self.size = 0  # bytes that the declared tensors will take on the device

    def tensor(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, rows: range | None = None
    ) -> Callable[[], Tensor]:
        """Declares a vector or a matrix that is never quantized. Calling the result reads it."""
        shard = Shard.of(shape[0], torch.Size(shape[1:]).numel(), rows)
        self.size += len(shard.rows) * shard.k * (dtype or self.dtype).itemsize
        return self._tensor(name, shape, shard, dtype or self.dtype)

    def linear(
        self, module: str, n: int, k: int, rows: range | None = None, columns: range | None = None
    ) -> LazyWeight:
        """Declares a linear module's weight, with its scales if it has any."""
        shard = Shard.of(n, k, rows, columns)
        return self._counted(
            self._as_served(lambda shard: self._linear(module, shard), shard, not module.endswith(HEAD))
        )

    def decoded(self, module: str, n: int, k: int, rows: range | None = None) -> Callable[[], Tensor]:
        """Declares a linear module's weight, to be held in the model's dtype however it is stored."""
        weight = self._counted(_decoded(self._linear(module, Shard.of(n, k, rows)), self.dtype))
        return lambda: weight.read().values

    def experts(
        self,
        name: str,
        count: int,
        hidden: int,
        width: int,
        experts: range | None = None,
        channels: range | None = None,
        input_major: bool = False,
    ) -> tuple[LazyWeight, LazyWeight]:
        """Declares a layer's experts as two weights: every gate and up in turn, and every down.

        They hold only these `experts`, and only these `channels` of each one's width. A file may hold
        all experts in one tensor, in which each is [K, N] if `input_major`.
        """
        gate, down = Shard.of(width, hidden, channels), Shard.of(hidden, width, None, channels)
        if fused := self._has_fused_experts(name, input_major):
            both, own = Shard.of(2 * width, hidden), gate.rows
            halves = [both._replace(rows=range(start + own.start, start + own.stop)) for start in (0, width)]
            firsts = [("gate_up", shard) for shard in ([both] if len(own) == width else halves)]
        else:
            firsts = [("gate", gate), ("up", gate)]

        def declare(index: int, part: str, shard: Shard) -> LazyWeight:
            if fused:
                return self._fused_expert(f"{name}.{part}_proj", count, index, shard, input_major)
            return self._linear(f"{name}.{index}.{part}_proj", shard)

        def stacked(pieces: list[tuple[str, Shard]]) -> LazyWeight:
            # Other ranks' experts are declared too, so that all ranks refuse and decode alike.
            parts = [
                self._as_served(partial(declare, index, part), shard, True)
                for index in range(count)
                for part, shard in pieces
            ]
            if not alike(parts):  # one GEMM serves them all, so they need one form
                parts = [_decoded(part, self.dtype) for part in parts]
            kept = range(count) if experts is None else experts
            return self._counted(fuse(parts[kept.start * len(pieces) : kept.stop * len(pieces)]))

        return stacked(firsts), stacked([("down", down)])

    def _as_served(
        self, declare: Callable[[Shard], LazyWeight], shard: Shard, quantizable: bool
    ) -> LazyWeight:
        weight = declare(shard)
        if weight.block is None and self._quantize_at_load and quantizable:
            weight = _quantized(declare, shard)
        too_fine = weight.table and weight.block and weight.block[1] % _FINEST_4BIT_GROUP
        # A CPU has no FP8 arithmetic, and decoding at every step would be most of the step.
        return weight if self.device.runs_triton and not too_fine else _decoded(weight, self.dtype)

    def _counted(self, weight: LazyWeight) -> LazyWeight:
        self.size += weight.size(self.dtype)
        return weight

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored."""

    @abstractmethod
    def cache_scales(self, attention: str, kv_heads: int, latent: bool) -> Tensor | None:
        """An FP8 cache's scales for one attention module, [2, KV heads], or None if it has none."""

    @abstractmethod
    def finish(self, skipped: Callable[[str], bool]) -> None:
        """Called when all is declared. Refuses other tensors, unless they are `skipped`."""

    @abstractmethod
    def _tensor(
        self, name: str, shape: tuple[int, ...], shard: Shard, dtype: torch.dtype
    ) -> Callable[[], Tensor]: ...

    @abstractmethod
    def _linear(self, module: str, shard: Shard) -> LazyWeight: ...

    @abstractmethod
    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        """Whether each projection of these experts is one tensor of them all."""

    @abstractmethod
    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        """One expert's [N, K], out of one tensor of them all."""


def _quantized(declare: Callable[[Shard], LazyWeight], shard: Shard) -> LazyWeight:
    """A block's scale depends on all of the block, so one that the area cuts is read whole."""
    blocks, inside = shard.widened(_AT_LOAD)
    floats, fine = declare(blocks), shard.finer(_AT_LOAD)

    def read() -> Weight:
        codes, scale = quantize(floats.read().values, _AT_LOAD)
        own = inside.cut(codes).clone(memory_format=torch.contiguous_format)
        return Weight(own, inside.scales(scale, _AT_LOAD, fine))

    return LazyWeight(*shard.shape, fine, read)


def _decoded(weight: LazyWeight, dtype: torch.dtype) -> LazyWeight:
    if (block := weight.block) is None:
        return weight

    def read() -> Weight:
        codes, scale = weight.read()
        assert scale is not None
        if weight.table:
            values = coding.dequantize(codes, scale, coding.Coding(weight.table, block[1]), weight.k)
        else:
            values = dequantize(codes, scale, block)
        return Weight(values.to(dtype), None)

    return weight._replace(block=None, table=None, read=read)
