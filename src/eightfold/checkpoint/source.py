"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets a lazy handle. The files' headers are checked
then, so a checkpoint that is wrong or too large is rejected before any weights are read.

Sizes are always those of the unsharded tensor. `rows` and `columns` select a shard: only that is read, and
its values are the same as in the unsharded tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.weight import (
    InputOrder,
    LazyWeight,
    alike,
    dequantized,
    every_other_row,
    fp8_shard,
    fuse,
    share_input_order,
)
from eightfold.dispatch import Device
from eightfold.kernels.common.fp8 import GROUP, quantize
from eightfold.kernels.gemm.weight import UNQUANTIZED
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

# A run of rows of every expert: a function from the expert's index and a shard to its weight, and the shard.
_ExpertPart = tuple[Callable[[int, Shard], LazyWeight], Shard]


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
        weight = self._counted(dequantized(stored, self.dtype))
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
        interleaved: bool = False,
    ) -> tuple[LazyWeight, LazyWeight]:
        """Declares a layer's experts as two stacked weights: each expert's gate and up, and each one's down.

        Only the given `experts` are kept, and only the given `channels` of their intermediate `width`.
        A file may store all experts in one tensor, in which each expert is [K, N] if `input_major`.
        There the rows of gate and up alternate if they are `interleaved`. Otherwise `projections` names an
        expert's gate, up and down.
        """
        gate = Shard.of(width, hidden, rows=channels)
        down = Shard.of(hidden, width, columns=channels)

        def separate(projection: str, index: int, shard: Shard) -> LazyWeight:
            return self._linear(f"{name}.{index}.{projection}", shard)

        def fused(projection: str, index: int, shard: Shard) -> LazyWeight:
            return self._fused_expert(f"{name}.{projection}", count, index, shard, input_major)

        def alternate_rows(first: int, index: int, shard: Shard) -> LazyWeight:
            both = shard._replace(n=2 * width, rows=range(2 * shard.rows.start, 2 * shard.rows.stop))
            return every_other_row(fused("gate_up_proj", index, both), first)

        stacked = partial(self._stacked_experts, count, range(count) if experts is None else experts)
        if not self._has_fused_experts(name, input_major):
            of_gate, of_up, of_down = (partial(separate, projection) for projection in projections)
            return stacked([(of_gate, gate), (of_up, gate)]), stacked([(of_down, down)])

        gate_up: list[_ExpertPart]
        if interleaved:
            gate_up = [(partial(alternate_rows, first), gate) for first in (0, 1)]
        else:
            up_rows = range(width + gate.rows.start, width + gate.rows.stop)
            runs = [range(2 * width)] if len(gate.rows) == width else [gate.rows, up_rows]
            gate_up = [(partial(fused, "gate_up_proj"), Shard.of(2 * width, hidden, rows)) for rows in runs]
        return stacked(gate_up), stacked([(partial(fused, "down_proj"), down)])

    def _stacked_experts(self, count: int, kept: range, parts: list[_ExpertPart]) -> LazyWeight:
        """Each of the `kept` experts' `parts`, one below another."""
        # Other ranks' experts are declared too, so all ranks raise the same errors and pick one format.
        by_expert = [
            [self._as_served(partial(declare, index), shard, quantizable=True) for declare, shard in parts]
            for index in range(count)
        ]
        # One GEMM serves them all, so they need the same format.
        if not alike([*chain(*by_expert)]) or not all(map(share_input_order, by_expert)):
            by_expert = [[dequantized(weight, self.dtype) for weight in own] for own in by_expert]
        weight = fuse([*chain(*by_expert[kept.start : kept.stop])])
        if weight.input_order:
            orders = [own[0].input_order.columns for own in by_expert if own[0].input_order]
            weight = weight._replace(input_order=InputOrder(torch.stack(orders), weight.input_order.width))
        return self._counted(weight)

    def expert_biases(
        self,
        name: str,
        count: int,
        hidden: int,
        width: int,
        experts: range | None = None,
        channels: range | None = None,
        interleaved: bool = False,
    ) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
        """Declares the biases of fused experts. Each is [experts, N], in the order of `experts`' weights."""
        read_gate_up = self.tensor(f"{name}.gate_up_proj_bias", count, 2 * width, rows=experts)
        read_down = self.tensor(f"{name}.down_proj_bias", count, hidden, rows=experts)
        own = channels or range(width)

        def gate_up() -> Tensor:
            stored = read_gate_up()
            halves = stored.view(-1, width, 2).mT if interleaved else stored.view(-1, 2, width)
            return halves[..., own.start : own.stop].flatten(1).contiguous()

        def down() -> Tensor:
            # The ranks' results are summed, so only the one with the first channels adds the bias.
            return read_down() if own.start == 0 else read_down().zero_()

        return gate_up, down

    def _as_served(
        self, declare: Callable[[Shard], LazyWeight], shard: Shard, quantizable: bool
    ) -> LazyWeight:
        """The weight in the format that kernels will read: as stored, quantized at load, or dequantized."""
        weight = declare(shard)
        if weight.format == UNQUANTIZED and self._quantize_at_load and quantizable:
            weight = _quantized(declare, shard)
        # A CPU has no FP8 arithmetic, and dequantizing the weights in every step would dominate its time.
        if not self.device.runs_triton:
            return dequantized(weight, self.dtype)
        if weight.format.table and weight.format.group % _MIN_4BIT_GROUP != 0:
            return dequantized(weight, self.dtype)
        return weight

    def _counted(self, weight: LazyWeight) -> LazyWeight:
        self.size += weight.size(self.dtype)
        return weight

    @abstractmethod
    def has(self, name: str, usually: bool = False) -> bool:
        """Whether an optional tensor is stored. Dummy weights have it if such checkpoints `usually` do."""

    def has_linear(self, module: str, usually: bool = False) -> bool:
        """Whether an optional linear module is stored, in any format."""
        packings = [each.packing for each in self.scheme.quantizations if each.packing]
        names = ["weight", *(packing.codes.name for packing in packings)]
        return any(self.has(f"{module}.{name}", usually) for name in names)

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

    def read() -> tuple[Tensor, Tensor]:
        codes, scale = quantize(floats.read().values, _LOAD_TIME_BLOCK)
        codes = inner.cut(codes).clone(memory_format=torch.contiguous_format)
        return codes, inner.scales(scale, _LOAD_TIME_BLOCK, shard_block)

    return fp8_shard(shard, _LOAD_TIME_BLOCK, read)
