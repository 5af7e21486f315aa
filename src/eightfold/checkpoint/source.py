"""Where a model gets its weights.

A model first declares each tensor that it needs, and gets something lazy. Whatever headers can show is
checked then, so a wrong checkpoint, or one too large, is refused before a byte of it is read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.checkpoint.formats import Scheme
from eightfold.checkpoint.weight import LazyWeight, Weight
from eightfold.dispatch import Device, Draw
from eightfold.kernels.fp8 import FP8, FP8_MAX, GROUP, Block, dequantize, grid_shape, quantize

HEAD = "lm_head"


class WeightSource(ABC):
    def __init__(self, scheme: Scheme, device: Device, dtype: torch.dtype, quantize_at_load: bool) -> None:
        self.scheme, self.device, self.dtype = scheme, device, dtype
        self._quantize_at_load = quantize_at_load
        self.size = 0  # bytes that the declared tensors will take on the device

    def tensor(self, name: str, *shape: int) -> Callable[[], Tensor]:
        """Declares a tensor that is never quantized. Calling the result reads it."""
        self.size += torch.Size(shape).numel() * self.dtype.itemsize
        return self._tensor(name, shape)

    def linear(self, module: str, n: int, k: int) -> LazyWeight:
        """Declares a linear module's weight, with its scales if it has any."""
        weight = self._linear(module, n, k)
        if weight.block is None and self._quantize_at_load and module != HEAD:
            weight = _quantized(weight, (GROUP, GROUP))
        if weight.block is not None and not self.device.runs_triton:
            # A CPU has no FP8 arithmetic, and decoding at every step would be most of the step.
            weight = _decoded(weight, weight.block, self.dtype)
        self.size += weight.size(self.dtype)
        return weight

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is stored."""

    @abstractmethod
    def finish(self) -> None:
        """Called when everything is declared; refuses tensors that nothing asked for."""

    @abstractmethod
    def _tensor(self, name: str, shape: tuple[int, ...]) -> Callable[[], Tensor]: ...

    @abstractmethod
    def _linear(self, module: str, n: int, k: int) -> LazyWeight: ...


def _quantized(weight: LazyWeight, block: Block) -> LazyWeight:
    return weight._replace(block=block, read=lambda: Weight(*quantize(weight.read().values, block)))


def _decoded(weight: LazyWeight, block: Block, dtype: torch.dtype) -> LazyWeight:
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

    def finish(self) -> None:
        pass

    def _draw(self) -> Draw:
        self._seed += 1
        return Draw(self._seed, self.device.torch)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        if name.endswith("norm.weight"):
            return lambda: self._draw().uniform(0.8, 1.2, *shape).to(self.dtype)
        return lambda: self._draw().normal(*shape).mul_(shape[-1] ** -0.5).to(self.dtype)

    def _linear(self, module: str, n: int, k: int) -> LazyWeight:
        if self.scheme.method is None or module == HEAD:
            values = self._tensor(module, (n, k))
            return LazyWeight(n, k, None, lambda: Weight(values(), None))
        block = self.scheme.blocks_for(n, k)[0]

        def read() -> Weight:
            draw, spread = self._draw(), FP8_MAX / 4
            codes = draw.normal(n, k).mul_(spread).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
            return Weight(codes, draw.uniform(0.7, 1.3, *grid_shape(n, k, block)) * (k**-0.5 / spread))

        return LazyWeight(n, k, block, read, self.scheme.weight_only)
