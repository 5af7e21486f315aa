"""Random weights in the config's format, sized so that activations stay near 1 through every layer."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.four_bit import shard_group_size
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import AttentionModules, Role, WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight
from eightfold.dispatch import Device, Draw
from eightfold.kernels.common.fp8 import FP8, FP8_MAX, ScaleBlock, cdiv, grid_shape
from eightfold.kernels.gemm.four_bit.coding import pack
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
        self._seed = seed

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
            values = self._random_shard(name, shard, dtype, make)
            return values if len(shape) > 1 else values.flatten()

        return read

    def _linear(self, module: str, shard: Shard) -> LazyWeight:
        return self._random_weight(module, shard, self.scheme.block_of(module, shard.n, shard.k))

    def _lm_head(self, module: str, shard: Shard) -> LazyWeight:
        # It stays in 16 bits, even though configs often leave it off their ignore lists.
        return self._random_weight(module, shard, block=None)

    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        return input_major and self.scheme.fuses_experts

    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        return self._random_weight(f"{name}.{index}", shard, self.scheme.block_of(name, shard.n, shard.k))

    def _random_weight(self, module: str, shard: Shard, block: ScaleBlock | None) -> LazyWeight:
        if block is None:
            values = self._tensor(module, (shard.n, shard.k), shard, self.dtype)
            return LazyWeight(*shard.shape, None, lambda: Weight(values(), None))
        if self.scheme.table:
            return self._four_bit(module, shard)
        return self._fp8(module, shard, block)

    def _fp8(self, module: str, shard: Shard, block: ScaleBlock) -> LazyWeight:
        spread = FP8_MAX / 4

        def make(draw: Draw, *size: int) -> Tensor:
            return draw.normal(*size).mul_(spread).clamp_(-FP8_MAX, FP8_MAX)

        def read() -> Weight:
            scale = shard.scales(self._scale_grid(module, shard, block), block) / spread
            return Weight(self._random_shard(module, shard, FP8, make), scale)

        return LazyWeight(*shard.shape, shard.scale_block(block), read, self.scheme.weight_only)

    def _four_bit(self, module: str, shard: Shard) -> LazyWeight:
        block = self.scheme.blocks[0]
        shard_block = (1, shard_group_size(shard, block[1]))

        def make(draw: Draw, *size: int) -> Tensor:
            return draw.uniform(0, 15.99, *size)

        def read() -> Weight:
            codes = self._random_shard(module, shard, torch.uint8, make)
            grid = self._scale_grid(module, shard, block)
            return Weight(pack(codes), 2 * shard.scales(grid, block, shard_block))

        return LazyWeight(*shard.shape, shard_block, read, weight_only=True, table=self.scheme.table)

    def _scale_grid(self, module: str, shard: Shard, block: ScaleBlock) -> Tensor:
        """The unsharded weight's scales, sized for codes of magnitude about 1."""
        shape = grid_shape(shard.n, shard.k, block)
        return self._generator(module, -1).uniform(0.7, 1.3, *shape).mul_(shard.k**-0.5)

    def _random_shard(self, name: str, shard: Shard, dtype: torch.dtype, make: _Sampler) -> Tensor:
        """Generates the tensor in bands of full rows, one at a time, and skips bands outside the shard."""
        out = torch.empty(shard.shape, dtype=dtype, device=self.device.torch)
        height = cdiv(_DRAWN_AT_ONCE, shard.k)
        rows = shard.rows
        for top in range(rows.start - rows.start % height, rows.stop, height):
            band = make(self._generator(name, top), min(height, shard.n - top), shard.k)
            first = max(top, rows.start)
            stop = min(top + height, rows.stop)
            within_band = shard._replace(rows=range(first - top, stop - top))
            out[first - rows.start : stop - rows.start] = within_band.cut(band)
        return out

    def _generator(self, name: str, part: int) -> Draw:
        return Draw(zlib.crc32(f"{self._seed} {name} {part}".encode()), self.device.torch)
