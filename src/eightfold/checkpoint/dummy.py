"""Random weights in the config's format, sized so that activations stay near 1 through every layer."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.formats.scheme import Quantization
from eightfold.checkpoint.four_bit import FourBitModule
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import AttentionModules, Role, WeightSource
from eightfold.checkpoint.weight import LazyWeight, fp8_shard, unquantized
from eightfold.dispatch import Device, Draw
from eightfold.kernels.common.fp8 import FP8, FP8_MAX, ScaleBlock, cdiv, grid_shape
from eightfold.parallel import ALONE, Group

_DRAWN_AT_ONCE = 2**22  # values

_Sampler = Callable[[Draw, int, int], Tensor]  # (draw, rows, columns) -> random values


class DummyWeights(WeightSource):
    """A value depends only on the seed, the tensor's name and its position, never on the sharding."""

    def __init__(
        self,
        scheme: Scheme,
        device: Device,
        dtype: torch.dtype,
        quantize_at_load: bool,
        seed: int = 0,
        group: Group = ALONE,
    ) -> None:
        super().__init__(scheme, device, dtype, quantize_at_load, group)
        self._random = _Random(seed, device.torch)

    def has(self, name: str, usually: bool = False) -> bool:
        return usually

    def integers(self, name: str, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int64)

    def cache_scales(self, modules: AttentionModules, kv_heads: int) -> Callable[[], Tensor]:
        key_scale = 0.017
        value_scale = key_scale if modules.latent_norm else 0.013
        return lambda: torch.tensor([[key_scale], [value_scale]]).repeat(1, kv_heads)

    def finish(self, skipped: Callable[[str], bool]) -> None:
        pass

    def _tensor(
        self, name: str, shape: tuple[int, ...], shard: Shard, dtype: torch.dtype, role: Role = "other"
    ) -> Callable[[], Tensor]:
        def make(draw: Draw, *size: int) -> Tensor:
            if role == "norm":
                return draw.uniform(0.8, 1.2, *size)
            if role == "zero-centered norm":
                return draw.uniform(-0.2, 0.2, *size)
            # A token's embedding must outweigh its context, or all tokens would choose the same few experts.
            std = 1 if role == "embedding" else shape[-1] ** -0.5
            return draw.normal(*size).mul_(std)

        def read() -> Tensor:
            values = self._random.shard(name, shard, dtype, make)
            return values if len(shape) > 1 else values.flatten()

        return read

    def _linear(self, module: str, shard: Shard) -> LazyWeight:
        return self._random_weight(module, shard, self.scheme.quantization_of(module, shard.n, shard.k))

    def _lm_head(self, module: str, shard: Shard) -> LazyWeight:
        # It stays in 16 bits, even though configs often leave it off their ignore lists.
        return self._random_weight(module, shard, None)

    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        return input_major and self.scheme.fuses_experts

    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        return self._random_weight(
            f"{name}.{index}", shard, self.scheme.quantization_of(name, shard.n, shard.k)
        )

    def _random_weight(self, module: str, shard: Shard, quantization: Quantization | None) -> LazyWeight:
        if quantization is None:
            return unquantized(*shard.shape, self._tensor(module, (shard.n, shard.k), shard, self.dtype))
        if quantization.format.table:
            return _RandomFourBit(self._random, module, shard.n, shard.k, quantization).lazy(shard)
        assert quantization.format.block is not None
        return self._fp8(module, shard, quantization.format.block)

    def _fp8(self, module: str, shard: Shard, block: ScaleBlock) -> LazyWeight:
        spread = FP8_MAX / 4

        def make(draw: Draw, *size: int) -> Tensor:
            return draw.normal(*size).mul_(spread).clamp_(-FP8_MAX, FP8_MAX)

        def read() -> tuple[Tensor, Tensor]:
            grid = self._random.factors(module, grid_shape(shard.n, shard.k, block)).mul_(shard.k**-0.5)
            return self._random.shard(module, shard, FP8, make), shard.scales(grid, block) / spread

        return fp8_shard(shard, block, read, self.scheme.weight_only)


class _Random(NamedTuple):
    """Random values that depend only on the seed and a tensor's name."""

    seed: int
    device: torch.device

    def factors(self, name: str, shape: tuple[int, int]) -> Tensor:
        """Values near 1, for an unsharded weight's scales."""
        return self.generator(name, -1).uniform(0.7, 1.3, *shape)

    def shard(self, name: str, shard: Shard, dtype: torch.dtype, make: _Sampler) -> Tensor:
        """Generates the tensor in bands of full rows, one at a time, and skips bands outside the shard."""
        out = torch.empty(shard.shape, dtype=dtype, device=self.device)
        height = cdiv(_DRAWN_AT_ONCE, shard.k)
        rows = shard.rows
        for top in range(rows.start - rows.start % height, rows.stop, height):
            band = make(self.generator(name, top), min(height, shard.n - top), shard.k)
            first = max(top, rows.start)
            stop = min(top + height, rows.stop)
            within_band = shard._replace(rows=range(first - top, stop - top))
            out[first - rows.start : stop - rows.start] = within_band.cut(band)
        return out

    def generator(self, name: str, part: int) -> Draw:
        return Draw(zlib.crc32(f"{self.seed} {name} {part}".encode()), self.device)


class _RandomFourBit(FourBitModule):
    def __init__(self, random: _Random, module: str, n: int, k: int, quantization: Quantization) -> None:
        self._random = random
        self._module = module
        self._k = k
        self.format = quantization.format
        self._grid = n, cdiv(k, self.format.group)
        if quantization.reordered:
            # Modules with the same input have the same order, so it must not depend on the module's name.
            order = Draw(random.seed, torch.device("cpu")).permutation(k)
            self.group_index = order.long() // self.format.group

    def codes(self, shard: Shard) -> Tensor:
        # Integers must average to their zero point, or every layer would amplify the activations' mean.
        lowest = 1 if self.format.is_integer else 0
        return self._random.shard(
            self._module, shard, torch.uint8, lambda draw, *size: draw.uniform(lowest, 15.99, *size)
        )

    def scales(self, rows: range) -> Tensor:
        factors = self._random.factors(self._module, self._grid)[rows.start : rows.stop]
        return self.format.scales_near(factors, self._k)

    def zero_points(self, rows: range) -> Tensor | None:
        if not self.format.zero_points:
            return None
        zero_points = self._random.generator(self._module, -2).uniform(7, 9.99, *self._grid)
        return zero_points[rows.start : rows.stop].to(torch.uint8)

    def global_scale(self) -> float:
        return self.format.typical_global_scale(self._k)
