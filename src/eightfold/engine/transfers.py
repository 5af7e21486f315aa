"""Copies between host and device that make neither wait.

A copy among kernels stops the device for several microseconds, while the copy engine takes over and hands
back. So the two that every step needs have streams of their own.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the current stream."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """On the current stream."""
    return tensor.to("cpu", non_blocking=True)


class Uploads:
    """Each overwrites the same memory, once the work that reads the last is done."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._released: torch.cuda.Event | None = None

    def release(self) -> None:
        """Marks the end of that work. Without it, the next copy waits for all that is queued."""
        if self._stream is not None:
            self._released = torch.cuda.current_stream().record_event()

    def copy(self, target: Tensor, values: NDArray[Any]) -> None:
        source = torch.from_numpy(values)
        if self._stream is None:
            target.copy_(source)
            return
        kernels = torch.cuda.current_stream()
        released, self._released = self._released or kernels.record_event(), None
        self._stream.wait_event(released)
        with torch.cuda.stream(self._stream):
            target.copy_(source.pin_memory(), non_blocking=True)
        kernels.wait_stream(self._stream)


class Downloads:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, tensor: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
        """The event follows the copy, and all that was queued before it."""
        if self._stream is None:
            return tensor, None
        self._stream.wait_stream(torch.cuda.current_stream())
        tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            return download(tensor), self._stream.record_event()
