"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets something lazy. Whatever headers can show is
checked then, so a wrong checkpoint, or one too large, is refused before a byte of it is read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.weight import LazyWeight, Weight, fuse
from eightfold.dispatch import Device, Draw
from eightfold.kernels.fp8 import FP8, FP8_MAX, GROUP, Block, dequantize, grid_shape, quantize

HEAD = "lm_head"


class WeightSource(ABC):
    def __init__(self, scheme: Scheme, device: Device, dtype: torch.dtype, quantize_at_load: bool) -> None:
        self.scheme, self.device, self.dtype = scheme, device, dtype
        self._quantize_at_load = quantize_at_load
        self.size = 0  # bytes that the declared tensors will take on the device

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
        """Declares a tensor that is never quantized. Calling the result reads it."""
        self.size += torch.Size(shape).numel() * (dtype or self.dtype).itemsize
        return self._tensor(name, shape, dtype or self.dtype)

    def linear(self, module: str, n: int, k: int) -> LazyWeight:
        """Declares a linear module's weight, with its scales if it has any."""
        return self._counted(self._as_served(self._linear(module, n, k), not module.endswith(HEAD)))

    def decoded(self, module: str, n: int, k: int) -> Callable[[], Tensor]:
        """Declares a linear module's weight, to be held in the model's dtype however it is stored."""
        weight = self._counted(_decoded(self._linear(module, n, k), self.dtype))
        return lambda: weight.read().values

    def experts(self, name: str, count: int, hidden: int, width: int) -> tuple[LazyWeight, LazyWeight]:
        """Declares a layer's experts as two weights: every gate and up in turn, and every down."""
        if self.has(f"{name}.gate_up_proj"):
            gate_ups = self._input_major(f"{name}.gate_up_proj", count, 2 * width, hidden)
            downs = self._input_major(f"{name}.down_proj", count, hidden, width)
        else:
            modules = [f"{name}.{index}" for index in range(count)]
            gate_ups = [
                self._linear(f"{m}.{part}_proj", width, hidden) for m in modules for part in ("gate", "up")
            ]
            downs = [self._linear(f"{module}.down_proj", hidden, width) for module in modules]
        return self._stacked(gate_ups), self._stacked(downs)

    def _stacked(self, parts: list[LazyWeight]) -> LazyWeight:
        parts = [self._as_served(part, True) for part in parts]
        if any(part.block is None for part in parts):  # one GEMM serves them all, so they need one form
            parts = [_decoded(part, self.dtype) for part in parts]
        return self._counted(fuse(parts))

    def _as_served(self, weight: LazyWeight, quantizable: bool) -> LazyWeight:
        if weight.block is None and self._quantize_at_load and quantizable:
            weight = _quantized(weight, (GROUP, GROUP))
        # A CPU has no FP8 arithmetic, and decoding at every step would be most of the step.
        return weight if self.device.runs_triton else _decoded(weight, self.dtype)

    def _counted(self, weight: LazyWeight) -> LazyWeight:
        self.size += weight.size(self.dtype)
        return weight

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored."""

    @abstractmethod
    def cache_scales(self, attention: str, kv_heads: int, keys_only: bool) -> Tensor | None:
        """An FP8 cache's scales for one attention module, [2, KV heads], or None if it has none."""

    @abstractmethod
    def finish(self, skipped: Callable[[str], bool]) -> None:
        """Called when all is declared. Refuses other tensors, unless they are `skipped`."""

    @abstractmethod
    def _tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]: ...

    @abstractmethod
    def _linear(self, module: str, n: int, k: int) -> LazyWeight: ...

    def _input_major(self, name: str, count: int, n: int, k: int) -> list[LazyWeight]:
        """Each expert's [N, K], out of one tensor of [experts, K, N]."""
        raise NotImplementedError


def _quantized(weight: LazyWeight, block: Block) -> LazyWeight:
    return weight._replace(block=block, read=lambda: Weight(*quantize(weight.read().values, block)))


def _decoded(weight: LazyWeight, dtype: torch.dtype) -> LazyWeight:
    if (block := weight.block) is None:
        return weight

    def read() -> Weight:
        codes, scale = weight.read()
        assert scale is not None
        return Weight(dequantize(codes, scale, block).to(dtype), None)

    return weight._replace(block=None, read=read)


class DummyWeights(WeightSource):
    """Random weights in the config's format, sized so that activations stay near 1 through every layer."""

    def __init__(
        self, scheme: Scheme, device: Device, dtype: torch.dtype, quantize_at_load: bool, seed: int = 0
    ) -> None:
        super().__init__(scheme, device, dtype, quantize_at_load)
        self._seed = seed

    def has(self, name: str) -> bool:
        return False

    def cache_scales(self, attention: str, kv_heads: int, keys_only: bool) -> Tensor:
        keys, values = 0.017, 0.017 if keys_only else 0.013
        return torch.tensor([[keys], [values]]).repeat(1, kv_heads)

    def finish(self, skipped: Callable[[str], bool]) -> None:
        pass

    def _draw(self) -> Draw:
        self._seed += 1
        return Draw(self._seed, self.device.torch)

    def _tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
        if name.endswith("norm.weight"):
            return lambda: self._draw().uniform(0.8, 1.2, *shape).to(dtype)
        # A token must outweigh its context, or every token would choose the same few experts.
        spread = 1 if name.endswith("embed_tokens.weight") else shape[-1] ** -0.5
        return lambda: self._draw().normal(*shape).mul_(spread).to(dtype)

    def _linear(self, module: str, n: int, k: int) -> LazyWeight:
        if self.scheme.method is None or module.endswith(HEAD):
            values = self._tensor(module, (n, k), self.dtype)
            return LazyWeight(n, k, None, lambda: Weight(values(), None))
        block = self.scheme.blocks_for(n, k)[0]

        def read() -> Weight:
            draw, spread = self._draw(), FP8_MAX / 4
            codes = draw.normal(n, k).mul_(spread).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
            return Weight(codes, draw.uniform(0.7, 1.3, *grid_shape(n, k, block)) * (k**-0.5 / spread))

        return LazyWeight(n, k, block, read, self.scheme.weight_only)
