"""Compiling Triton kernels for a GPU without running them, or having it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from eightfold.dispatch.device import Device


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def get_current_device(self) -> str:
        return self._device.arch  # Triton files its binaries under this, apart from any real GPU's

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self._device.vendor == "nvidia":
            return GPUTarget("cuda", self._device.capability, 32)
        return GPUTarget("hip", self._device.arch, 64 if self._device.arch.startswith("gfx9") else 32)


@contextmanager
def compiling_for(device: Device) -> Iterator[list[Any]]:
    """Inside, a Triton launch only compiles, into the same disk cache as a real one. Yields the binaries."""
    from triton.runtime import JITFunction, driver

    binaries: list[Any] = []
    launch = JITFunction.run

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        binaries.append(launch(function, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(type(driver), "active", _AbsentGpu(device), create=True),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield binaries
