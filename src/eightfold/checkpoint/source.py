"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets a lazy handle. The files' headers are checked
then, so a checkpoint that is wrong or too large is rejected before any weights are read.

Sizes are always those of the unsharded tensor. `rows` and `columns` select a shard: only that is read, and
its values are the same as in the unsharded tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.shard import ExpertsShard, Shard
from eightfold.checkpoint.weight import (
    LazyWeight,
    dequantized,
    every_other_row,
    fp8_shard,
    stack_experts,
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
_4BIT_GROUP_MULTIPLE = 4  # kernels need whole bytes in a group, and groups of 2 are smaller in 16 bits

# What a tensor is for. Dummy weights need it, to give each a likely size.
Role = Literal["norm", "zero-centered norm", "embedding", "other"]


class _ExpertPart(NamedTuple):
    """A run of rows that every expert has, such as its gate."""

    declare: Callable[[int, Shard], LazyWeight]  # takes an expert's index
    shard: Shard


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
        shard: ExpertsShard,
        *,
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        input_major: bool = False,
        interleaved: bool = False,
    ) -> tuple[LazyWeight, LazyWeight]:
        """Declares a layer's experts as two stacked weights: each expert's gate and up, and each one's down.

        `projections` names an expert's gate, up and down. A file may instead fuse experts into one tensor.
        There each expert is [K, N] if `input_major`, and the rows of gate and up alternate if `interleaved`.
        """
        if self._has_fused_experts(name, input_major):
            gate_up, down = self._fused_parts(name, shard, input_major, interleaved)
        else:
            gate_up, down = self._separate_parts(name, shard, projections)
        return self._stacked_experts(shard, gate_up), self._stacked_experts(shard, down)

    def _separate_parts(
        self, name: str, shard: ExpertsShard, projections: tuple[str, str, str]
    ) -> tuple[list[_ExpertPart], list[_ExpertPart]]:
        def declare(projection: str, index: int, part: Shard) -> LazyWeight:
            return self._linear(f"{name}.{index}.{projection}", part)

        gate, up, down = (partial(declare, projection) for projection in projections)
        return [_ExpertPart(gate, shard.gate), _ExpertPart(up, shard.gate)], [_ExpertPart(down, shard.down)]

    def _fused_parts(
        self, name: str, shard: ExpertsShard, input_major: bool, interleaved: bool
    ) -> tuple[list[_ExpertPart], list[_ExpertPart]]:
        width = shard.width
        channels = shard.channels

        def declare(projection: str, index: int, part: Shard) -> LazyWeight:
            return self._fused_expert(f"{name}.{projection}", shard.total, index, part, input_major)

        def declare_alternate_rows(first: int, index: int, part: Shard) -> LazyWeight:
            both = part._replace(n=2 * width, rows=range(2 * part.rows.start, 2 * part.rows.stop))
            return every_other_row(declare("gate_up_proj", index, both), first)

        def gate_up_rows(rows: range) -> _ExpertPart:
            return _ExpertPart(partial(declare, "gate_up_proj"), Shard.of(2 * width, shard.hidden, rows))

        if interleaved:
            gate_up = [_ExpertPart(partial(declare_alternate_rows, first), shard.gate) for first in (0, 1)]
        elif len(channels) == width:
            gate_up = [gate_up_rows(range(2 * width))]
        else:
            up_rows = range(width + channels.start, width + channels.stop)
            gate_up = [gate_up_rows(channels), gate_up_rows(up_rows)]
        return gate_up, [_ExpertPart(partial(declare, "down_proj"), shard.down)]

    def _stacked_experts(self, shard: ExpertsShard, parts: list[_ExpertPart]) -> LazyWeight:
        # Other ranks' experts are declared too, so all ranks raise the same errors and pick one format.
        by_expert = [
            [self._as_served(partial(part.declare, index), part.shard, quantizable=True) for part in parts]
            for index in range(shard.total)
        ]
        return self._counted(stack_experts(by_expert, shard.experts, self.dtype))

    def expert_biases(
        self, name: str, shard: ExpertsShard, *, interleaved: bool = False
    ) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
        """Declares the experts' biases. Each is [experts, N], in the order of `experts`' weights."""
        width = shard.width
        channels = shard.channels
        is_fused = not self.has_linear(f"{name}.0.gate_proj")
        if is_fused:
            read_gate_up = self.tensor(
                f"{name}.gate_up_proj_bias", shard.total, 2 * width, rows=shard.experts
            )
            read_down = self.tensor(f"{name}.down_proj_bias", shard.total, shard.hidden, rows=shard.experts)
        else:
            read_gate_up = self._separate_biases(name, shard, ("gate_proj", "up_proj"), width)
            read_down = self._separate_biases(name, shard, ("down_proj",), shard.hidden)

        def gate_up() -> Tensor:
            stored = read_gate_up()
            halves = stored.view(-1, width, 2).mT if is_fused and interleaved else stored.view(-1, 2, width)
            return halves[..., channels.start : channels.stop].flatten(1).contiguous()

        def down() -> Tensor:
            # The ranks' results are summed, so only the one with the first channels adds the bias.
            return read_down() if channels.start == 0 else read_down().zero_()

        return gate_up, down

    def _separate_biases(
        self, name: str, shard: ExpertsShard, projections: tuple[str, ...], n: int
    ) -> Callable[[], Tensor]:
        """A row for each of this rank's experts, with its projections' biases side by side."""
        reads = []
        for index, projection in product(range(shard.total), projections):
            bias = f"{name}.{index}.{projection}.bias"
            if index in shard.experts:
                reads.append(self.tensor(bias, n))
            else:
                self.tensor(bias, n, rows=range(0))  # declared, so that all ranks raise the same errors
        return lambda: torch.cat([read() for read in reads]).view(len(shard.experts), -1)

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
        if weight.format.table and weight.format.group % _4BIT_GROUP_MULTIPLE != 0:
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
