"""CUDA C++ kernels, compiled at run time by NVRTC: no nvcc and no build step."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from eightfold.dispatch import Device
from eightfold.dispatch.ahead_of_time import Binary, compiled


class CudaKernel:
    """The `extern "C"` function that has its file's name, with `defines` as macros."""

    def __init__(self, source: Path, device: Device, shared_memory: int, **defines: int) -> None:
        self._recipe = source, device.host_arch or device.arch, tuple(defines.items())
        self._shared_memory = shared_memory

    def launch(self, grid: tuple[int, int], threads: int, *arguments: Tensor | int | None) -> None:
        """Tensors and None are passed as pointers, and integers as `long long`."""
        if (binaries := compiled.get()) is not None:
            binaries.append(Binary(self._shared_memory, _compile(*self._recipe)[1]))
            return
        values = tuple(value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments)
        function = _load(*self._recipe)
        stream = torch.cuda.current_stream().cuda_stream
        packed = values, (ctypes.c_longlong,) * len(values)
        _checked(
            driver.cuLaunchKernel(function, *grid, 1, threads, 1, 1, self._shared_memory, stream, packed, 0)
        )


@cache
def _compile(source: Path, arch: str, defines: tuple[tuple[str, int], ...]) -> tuple[bytes, str]:
    """The binary, and its PTX."""
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    options = [f"--gpu-architecture={arch}", "-std=c++17", *(f"-D{name}={value}" for name, value in defines)]

    def fetch(what: str) -> bytes:
        buffer = b" " * _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            raise RuntimeError(fetch("ProgramLog").decode())
        return fetch("CUBIN"), fetch("PTX").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _load(source: Path, arch: str, defines: tuple[tuple[str, int], ...]) -> Any:
    # A library, unlike a module, needs no context to be current in the thread that loads it.
    library = _checked(driver.cuLibraryLoadData(_compile(source, arch, defines)[0], [], [], 0, [], [], 0))
    return driver.CUfunction(int(_checked(driver.cuLibraryGetKernel(library, source.stem.encode()))))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA error {status.name}")
    return values[0] if values else None
