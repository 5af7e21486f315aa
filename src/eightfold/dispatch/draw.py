"""Seeded random inputs."""

import torch
from torch import Tensor


class Draw:
    """Makes random tensors on one device. On the meta device they have no data, which suits compiling."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator, device=self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device, dtype=torch.int32)

    def activations(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """Rows of varying magnitude, with outlier channels as real models have, and one all-zero row."""
        values = self.normal(rows, columns) * self.uniform(0.3, 3, rows, 1)
        values[:, 5::211] *= 20
        if rows > 2:
            values[rows // 2] = 0
        return values.to(dtype)
