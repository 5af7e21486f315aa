"""The versions on which a kernel's behaviour depends."""

import ctypes
import re
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from eightfold.console import notice

_SUPPORTED = {"torch": ((2, 11), (2, 14)), "triton": ((3, 6), (3, 9))}
_MISSING = "none"


@cache
def library_versions(vendor: str) -> tuple[tuple[str, str], ...]:
    """Pairs of library name and version. An unsupported version only warns, as trials show what works."""
    versions = {"torch": str(torch.__version__)}
    if vendor != "cpu":
        versions["triton"] = _installed("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
    if vendor == "nvidia":
        # From CUDA 13 on, NVIDIA's wheels have no suffix.
        versions["nvrtc"] = _loaded_nvrtc(_installed("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"))
        versions["cublas"] = _installed("nvidia-cublas", "nvidia-cublas-cu12")
        versions["cuda"] = torch.version.cuda or _MISSING
        versions["driver"] = nvidia_driver() or _MISSING
    elif vendor == "amd":
        module = Path("/sys/module/amdgpu/version")
        versions["rocm"] = torch.version.hip or _MISSING
        versions["driver"] = module.read_text().strip() if module.exists() else _MISSING

    for name, (oldest, newest) in _SUPPORTED.items():
        numbers = re.findall(r"\d+", versions.get(name, ""))
        release = tuple(int(number) for number in numbers[:2])
        if release and not oldest <= release <= newest:
            supported = " to ".join(f"{major}.{minor}" for major, minor in (oldest, newest))
            notice(f"{name} {versions[name]} is outside the supported {supported}. Continuing anyway.")
    return tuple(versions.items())


def _installed(*wheels: str) -> str:
    """The versions of those `wheels` that are installed, separated by commas."""
    versions = []
    for wheel in wheels:
        distribution = next(iter(metadata.distributions(name=wheel)), None)
        if distribution:
            versions.append(distribution.version)
    return ", ".join(versions) or _MISSING


def _loaded_nvrtc(wheel_versions: str) -> str:
    """The version of the NVRTC in use, which may be any installed wheel's or the system's.

    NVRTC reports only its major and minor version, so the patch level comes from the matching wheel.
    """
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return _MISSING
    for version in wheel_versions.split(", "):
        if version.startswith(f"{major}.{minor}."):
            return version
    return f"{major}.{minor}"


def nvidia_driver() -> str | None:
    """The driver's version, or None if no driver is running."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or None
