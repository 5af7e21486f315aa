"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets a lazy handle. The files' headers are checked
then, so a checkpoint that is wrong or too large is rejected before any weights are read.

Sizes are always those of the unsharded tensor. `rows` and `columns` select a shard: only that is read, and
its values are the same as in the unsharded tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.weight import LazyWeight, Weight, alike, fuse
from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, dequantize, quantize
from eightfold.kernels.gemm.four_bit import coding
from eightfold.parallel import ALONE, Group

# Transformers puts it before the text model's names, in a checkpoint that also has a vision tower.
MULTIMODAL_PREFIX = "language_model."
# In memory, Transformers nests the text model instead, and this takes the place of "model.". Adapters and
# some quantizers' checkpoints have those names.
NESTED_PREFIX = "model.language_model."
_LOAD_TIME_BLOCK = (GROUP, GROUP)  # the scale block of weights that are quantized while loading
_MIN_4BIT_GROUP = 4  # with fewer columns per scale, a weight is smaller in 16 bits

# What a tensor is for. Dummy weights need it, to give each a likely size.
Role = Literal["norm", "zero-centered norm", "embedding", "other"]


class AttentionModules(NamedTuple):
    """The modules beside which a checkpoint keeps the scales of one layer's FP8 KV cache."""

    attention: str  # the other names are relative to this one
    k: str  # the projection that makes the keys
    v: str
    latent_norm: str | None = None  # only MLA has one


class WeightSource(ABC):
    def __init__(
        self, scheme: Scheme, device: Device, dtype: torch.dtype, quantize_at_load: bool, group: Group = ALONE
    ) -> None:
        self.scheme = scheme
        self.device = device
        self.dtype = dtype
        self.group = group
        self._quantize_at_load = quantize_at_load
        self.size = 0  # bytes that the declared tensors will take on the device

    def tensor(
        self,
        name: str,
        *shape: int,
        role: Role = "other",
        dtype: torch.dtype | None = None,
        rows: range | None = None,
    ) -> Callable[[], Tensor]:
        """Declares a vector or a matrix that is never quantized. Calling the result reads it."""
        shard = Shard.of(shape[0], torch.Size(shape[1:]).numel(), rows)
        dtype = dtype or self.dtype
        self.size += len(shard.rows) * shard.k * dtype.itemsize
        return self._tensor(name, shape, shard, dtype, role)

    def norm(
        self, module: str, width: int, zero_centered: bool = False, rows: range | None = None
    ) -> Callable[[], Tensor]:
        """Declares what an RMS norm multiplies by: its weight, or 1 + weight if it is `zero_centered`."""
        name = f"{module}.weight"
        if not zero_centered:
            return self.tensor(name, width, role="norm", rows=rows)
        # The 1 is added here, so every kernel with a norm serves both kinds. The sum is rounded once.
        shard = Shard.of(width, 1, rows)
        self.size += len(shard.rows) * self.dtype.itemsize
        read = self._tensor(name, (width,), shard, torch.float32, "zero-centered norm")
        return lambda: (read() + 1).to(self.dtype)

    def linear(
        self,
        module: str,
        n: int,
        k: int,
        rows: range | None = None,
        columns: range | None = None,
        quantizable: bool = True,
    ) -> LazyWeight:
        """Declares a linear module's weight and any scales. Only if `quantizable` is it quantized at load."""
        shard = Shard.of(n, k, rows, columns)
        return self._counted(self._as_served(partial(self._linear, module), shard, quantizable))

    def lm_head(self, module: str, n: int, k: int, rows: range) -> LazyWeight:
        """Like `linear`, but the weight is quantized only if it is stored so."""
        shard = Shard.of(n, k, rows)
        return self._counted(self._as_served(partial(self._lm_head, module), shard, quantizable=False))

    def dequantized(self, module: str, n: int, k: int, rows: range | None = None) -> Callable[[], Tensor]:
        """Declares a linear module's weight, to be held in the model's dtype however it is stored."""
        stored = self._linear(module, Shard.of(n, k, rows))
        weight = self._counted(_dequantized(stored, self.dtype))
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
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> tuple[LazyWeight, LazyWeight]:
        """Declares a layer's experts as two stacked weights: each expert's gate and up, and each one's down.

        Only the given `experts` are kept, and only the given `channels` of their intermediate `width`.
        A file may store all experts in one tensor, in which each expert is [K, N] if `input_major`.
        Otherwise `projections` names an expert's gate, up and down.
        """
        gate_name, up_name, down_name = projections
        gate = Shard.of(width, hidden, rows=channels)
        down = Shard.of(hidden, width, columns=channels)
        fused = self._has_fused_experts(name, input_major)
        if not fused:
            gate_up = [(gate_name, gate), (up_name, gate)]
        elif len(gate.rows) == width:
            gate_up = [("gate_up_proj", Shard.of(2 * width, hidden))]
        else:
            up_rows = range(width + gate.rows.start, width + gate.rows.stop)
            gate_up = [("gate_up_proj", Shard.of(2 * width, hidden, rows)) for rows in (gate.rows, up_rows)]

        def declare(index: int, part: str, shard: Shard) -> LazyWeight:
            if fused:
                return self._fused_expert(f"{name}.{part}", count, index, shard, input_major)
            return self._linear(f"{name}.{index}.{part}", shard)

        def stacked(pieces: list[tuple[str, Shard]]) -> LazyWeight:
            # Other ranks' experts are declared too, so all ranks raise the same errors and pick one format.
            parts = [
                self._as_served(partial(declare, index, part), shard, quantizable=True)
                for index in range(count)
                for part, shard in pieces
            ]
            if not alike(parts):  # one GEMM serves them all, so they need the same format
                parts = [_dequantized(part, self.dtype) for part in parts]
            kept = range(count) if experts is None else experts
            return self._counted(fuse(parts[kept.start * len(pieces) : kept.stop * len(pieces)]))

        return stacked(gate_up), stacked([("down_proj" if fused else down_name, down)])

    def _as_served(
        self, declare: Callable[[Shard], LazyWeight], shard: Shard, quantizable: bool
    ) -> LazyWeight:
        """The weight in the format that kernels will read: as stored, quantized at load, or dequantized."""
        weight = declare(shard)
        if weight.block is None and self._quantize_at_load and quantizable:
            weight = _quantized(declare, shard)
        # A CPU has no FP8 arithmetic, and dequantizing the weights in every step would dominate its time.
        if not self.device.runs_triton:
            return _dequantized(weight, self.dtype)
        if weight.table and weight.block and weight.block[1] % _MIN_4BIT_GROUP != 0:
            return _dequantized(weight, self.dtype)
        return weight

    def _counted(self, weight: LazyWeight) -> LazyWeight:
        self.size += weight.size(self.dtype)
        return weight

    @abstractmethod
    def has(self, name: str, usually: bool = False) -> bool:
        """Whether an optional tensor is stored. Dummy weights have it if such checkpoints `usually` do."""

    @abstractmethod
    def integers(self, name: str, count: int) -> Tensor:
        """Reads a small vector of integers at once, as int64 on the host."""

    @abstractmethod
    def cache_scales(self, modules: AttentionModules, kv_heads: int) -> Callable[[], Tensor | None]:
        """Declares an attention module. Calling the result reads its scales, [2, KV heads], if it has any."""

    @abstractmethod
    def finish(self, skipped: Callable[[str], bool]) -> None:
        """Call after the last declaration. Raises if a tensor is neither declared nor `skipped`."""

    @abstractmethod
    def _tensor(
        self, name: str, shape: tuple[int, ...], shard: Shard, dtype: torch.dtype, role: Role = "other"
    ) -> Callable[[], Tensor]: ...

    @abstractmethod
    def _linear(self, module: str, shard: Shard) -> LazyWeight: ...

    def _lm_head(self, module: str, shard: Shard) -> LazyWeight:
        return self._linear(module, shard)

    @abstractmethod
    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        """Whether each projection is stored as one tensor that holds all the experts."""

    @abstractmethod
    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        """One expert's [N, K] weight, from a tensor that holds all the experts."""


def _quantized(declare: Callable[[Shard], LazyWeight], shard: Shard) -> LazyWeight:
    """Quantizes at load. A scale depends on its whole block, so blocks that the shard cuts are read whole."""
    outer, inner = shard.widened(_LOAD_TIME_BLOCK)
    floats = declare(outer)
    shard_block = shard.scale_block(_LOAD_TIME_BLOCK)

    def read() -> Weight:
        codes, scale = quantize(floats.read().values, _LOAD_TIME_BLOCK)
        codes = inner.cut(codes).clone(memory_format=torch.contiguous_format)
        return Weight(codes, inner.scales(scale, _LOAD_TIME_BLOCK, shard_block))

    return LazyWeight(*shard.shape, shard_block, read)


def _dequantized(weight: LazyWeight, dtype: torch.dtype) -> LazyWeight:
    block = weight.block
    if block is None:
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
