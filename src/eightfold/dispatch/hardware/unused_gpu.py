"""Why PyTorch cannot use a GPU that is in this machine."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from eightfold.dispatch.hardware.versions import nvidia_driver
from eightfold.errors import one_line

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_PCI_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators such as the MI300
_AMD_DRIVER = Path("/dev/kfd")
_OLDEST_NVIDIA_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
_PLATFORMS = {"NVIDIA": "CUDA", "AMD": "ROCm"}
_VISIBILITY_VARIABLES = {
    "NVIDIA": ("CUDA_VISIBLE_DEVICES",),
    "AMD": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}
_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


def why_gpu_is_unused() -> str | None:
    """Why PyTorch sees no GPU, and what to do about it. None if the machine has no GPU."""
    present = _vendors_present()
    if not present:
        return None
    built_for = _vendor_of_torch_build()
    if built_for not in present:
        # If there is also an NVIDIA card, the AMD GPU is usually the CPU's integrated graphics.
        vendor = "NVIDIA" if "NVIDIA" in present else "AMD"
        return _wrong_build(vendor, built_for)
    cause = _nvidia_driver_fault() if built_for == "NVIDIA" else _amd_driver_fault()
    cause = cause or _hidden_by_variables(built_for) or _error_at_init()
    return f"This machine has an {built_for} GPU, but {cause}"


def _vendors_present() -> set[str]:
    # WSL and some sandboxes have NVIDIA's driver, but do not list the card.
    vendors = {"NVIDIA"} if nvidia_driver() else set()
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor = (device / "vendor").read_text().strip()
            if vendor in _PCI_VENDORS and (device / "class").read_text().startswith(_PCI_GPU_CLASSES):
                vendors.add(_PCI_VENDORS[vendor])
    return vendors


def _vendor_of_torch_build() -> str:
    """Empty for a CPU-only build."""
    if torch.version.hip:
        return "AMD"
    return "NVIDIA" if torch.version.cuda else ""


def _wrong_build(vendor: str, built_for: str) -> str:
    build = f"built for {_PLATFORMS[built_for]}" if built_for else "a CPU-only build"
    return (
        f"This machine has an {vendor} GPU, but PyTorch {torch.__version__} is {build}. "
        f"Install PyTorch for {_PLATFORMS[vendor]}: {_INSTALL_PAGE}"
    )


def _nvidia_driver_fault() -> str | None:
    driver = nvidia_driver()
    if driver is None:
        return (
            "no working NVIDIA driver was found. Install it, or reboot after an update. "
            "A container must be given the GPU (docker run --gpus all)."
        )
    cuda = str(torch.version.cuda)
    oldest = _OLDEST_NVIDIA_DRIVER.get(cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < oldest:
        return (
            f"its driver is {driver}, and PyTorch for CUDA {cuda} needs {oldest} or newer. "
            f"Update the driver, or install PyTorch for an older CUDA: {_INSTALL_PAGE}"
        )
    return None


def _amd_driver_fault() -> str | None:
    if not _AMD_DRIVER.exists():
        return (
            f"{_AMD_DRIVER} is missing. Install the amdgpu driver. "
            "A container must be given the GPU (docker run --device /dev/kfd --device /dev/dri)."
        )
    if not os.access(_AMD_DRIVER, os.R_OK | os.W_OK):
        return f"this user may not open {_AMD_DRIVER}. Join the groups render and video."
    return None


def _hidden_by_variables(vendor: str) -> str | None:
    names = [name for name in _VISIBILITY_VARIABLES[vendor] if name in os.environ]
    # `device_count` respects these variables, but also counts GPUs that fail to initialize.
    if not names or torch.cuda.device_count() > 0:
        return None
    settings = " with ".join(f"{name}={os.environ[name]!r}" for name in names)
    return f"{settings} hides it. Unset that, or name a GPU that exists."


def _error_at_init() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"PyTorch cannot start it: {one_line(error)}"
    return "PyTorch reports it as unavailable."
