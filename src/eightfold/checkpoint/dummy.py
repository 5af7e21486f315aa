"""Random weights in the config's format, sized so that activations stay near 1 through every layer."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.four_bit import group_in
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import HEAD, WeightSource
from eightfold.checkpoint.weight import LazyWeight, Weight
from eightfold.dispatch import Device, Draw
from eightfold.kernels.common.fp8 import FP8, FP8_MAX, Block, cdiv, grid_shape
from eightfold.kernels.gemm.four_bit.coding import pack
from eightfold.parallel import ALONE, Group

_DRAWN_AT_ONCE = 2**22  # values

Maker = Callable[[Draw, int, int], Tensor]  # of so many rows and columns


class DummyWeights(WeightSource):
    """A value depends on the seed, its tensor's name and its place, so ranks agree however they split it."""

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

    def has(self, name: str) -> bool:
        return False

    def cache_scales(self, attention: str, kv_heads: int, latent: bool) -> Tensor:
        keys, values = 0.017, 0.017 if latent else 0.013
        return torch.tensor([[keys], [values]]).repeat(1, kv_heads)

    def finish(self, skipped: Callable[[str], bool]) -> None:
        pass

    def _tensor(
        self, name: str, shape: tuple[int, ...], shard: Shard, dtype: torch.dtype
    ) -> Callable[[], Tensor]:
        def make(draw: Draw, *size: int) -> Tensor:
            if name.endswith("norm.weight"):
                return draw.uniform(0.8, 1.2, *size)
            # A token must outweigh its context, or every token would choose the same few experts.
            return draw.normal(*size).mul_(1 if name.endswith("embed_tokens.weight") else shape[-1] ** -0.5)

        return lambda: self._drawn(name, shard, dtype, make).view(-1, *shard.shape[1:] * (len(shape) - 1))

    def _linear(self, module: str, shard: Shard) -> LazyWeight:
        # Configs often leave the output head off their ignore lists, and it stays in 16 bits all the same.
        block = None if module.endswith(HEAD) else self.scheme.block_of(module, shard.n, shard.k)
        return self._random_weight(module, shard, block)

    def _has_fused_experts(self, name: str, input_major: bool) -> bool:
        return input_major and self.scheme.fuses_experts

    def _fused_expert(self, name: str, count: int, index: int, shard: Shard, input_major: bool) -> LazyWeight:
        return self._random_weight(f"{name}.{index}", shard, self.scheme.block_of(name, shard.n, shard.k))

    def _random_weight(self, module: str, shard: Shard, block: Block | None) -> LazyWeight:
        if block is None:
            values = self._tensor(module, shard[:2], shard, self.dtype)
            return LazyWeight(*shard.shape, None, lambda: Weight(values(), None))
        return self._four_bit(module, shard) if self.scheme.table else self._fp8(module, shard, block)

    def _fp8(self, module: str, shard: Shard, block: Block) -> LazyWeight:
        spread = FP8_MAX / 4

        def make(draw: Draw, *size: int) -> Tensor:
            return draw.normal(*size).mul_(spread).clamp_(-FP8_MAX, FP8_MAX)

        def read() -> Weight:
            scale = shard.scales(self._grid(module, shard, block), block) / spread
            return Weight(self._drawn(module, shard, FP8, make), scale)

        return LazyWeight(*shard.shape, shard.finer(block), read, self.scheme.weight_only)

    def _four_bit(self, module: str, shard: Shard) -> LazyWeight:
        block = self.scheme.blocks[0]
        fine = 1, group_in(shard, block[1])

        def read() -> Weight:
            codes = self._drawn(module, shard, torch.uint8, lambda draw, *size: draw.uniform(0, 15.99, *size))
            return Weight(pack(codes), 2 * shard.scales(self._grid(module, shard, block), block, fine))

        return LazyWeight(*shard.shape, fine, read, weight_only=True, table=self.scheme.table)

    def _grid(self, module: str, shard: Shard, block: Block) -> Tensor:
        """The whole weight's scales, for codes of about 1."""
        return (
            self._draw(module, -1).uniform(0.7, 1.3, *grid_shape(shard.n, shard.k, block)).mul_(shard.k**-0.5)
        )

    def _drawn(self, name: str, shard: Shard, dtype: torch.dtype, make: Maker) -> Tensor:
        """Draws the bands of whole rows that the area touches, one at a time."""
        out = torch.empty(shard.shape, dtype=dtype, device=self.device.torch)
        height, rows = cdiv(_DRAWN_AT_ONCE, shard.k), shard.rows
        for top in range(rows.start - rows.start % height, rows.stop, height):
            band = make(self._draw(name, top), min(height, shard.n - top), shard.k)
            first, stop = max(top, rows.start), min(top + height, rows.stop)
            own = shard._replace(rows=range(first - top, stop - top))
            out[first - rows.start : stop - rows.start] = own.cut(band)
        return out

    def _draw(self, name: str, part: int) -> Draw:
        return Draw(zlib.crc32(f"{self._seed} {name} {part}".encode()), self.device.torch)
