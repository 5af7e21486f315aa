"""Compiles kernels without running them, for a GPU that need not be present."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from unittest import mock

from eightfold.dispatch.hardware.device import Device

_MATRIX_INSTRUCTION = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)[\w.:]*")


class Binary(NamedTuple):
    shared_memory: int
    assembly: str  # PTX or AMDGCN

    @property
    def matrix_instructions(self) -> set[str]:
        return set(_MATRIX_INSTRUCTION.findall(self.assembly))


# Set inside `compiling_for`. A launch then appends its binary to this list instead of running it.
compiled: ContextVar[list[Binary] | None] = ContextVar("compiled", default=None)


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, device: Device) -> None:
        self._vendor = device.vendor
        self._arch = device.host_arch or device.arch

    def get_current_device(self) -> str:
        return self._arch  # Triton caches binaries under this key, apart from any real GPU's

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self._vendor == "nvidia":
            return GPUTarget("cuda", int(self._arch.removeprefix("sm_")), 32)
        return GPUTarget("hip", self._arch, 64 if self._arch.startswith("gfx9") else 32)


@contextmanager
def compiling_for(device: Device) -> Iterator[list[Binary]]:
    """Inside this block, a launch only compiles, into Triton's usual disk cache.

    It patches Triton for the whole process, so use it only in a trial process.
    """
    from triton.runtime import JITFunction, driver

    binaries: list[Binary] = []
    launch = JITFunction.run

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        for parameter, value in zip(function.params, arguments, strict=False):
            # Triton compiles this, and its interpreter runs it, but a real launch fails.
            if value is None and parameter.annotation in ("fp32", "i32"):
                raise TypeError(f"{parameter.name} is annotated as a number, and was given None")
        kernel = launch(function, *arguments, **options | {"warmup": True})
        binaries.append(Binary(kernel.metadata.shared, kernel.asm["ptx" if device.capability else "amdgcn"]))

    # Triton's own call to set a driver cannot be undone on a machine that has no real driver.
    absent = _AbsentGpu(device)
    with (
        mock.patch.object(type(driver), "active", property(lambda _: absent), create=True),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        token = compiled.set(binaries)
        try:
            yield binaries
        finally:
            compiled.reset(token)
