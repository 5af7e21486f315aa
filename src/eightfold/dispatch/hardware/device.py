"""What kernels may know about the hardware."""

from dataclasses import dataclass
from typing import Literal

import torch

Vendor = Literal["cpu", "nvidia", "amd"]


@dataclass(frozen=True)
class Device:
    """A GPU or CPU. It is a plain value, so that tests and `doctor` can describe one that is absent."""

    vendor: Vendor
    arch: str  # "sm_90", "gfx942", "cpu", or "interpreter" for Triton's interpreter on the CPU
    name: str
    sm_count: int = 1
    shared_memory: int = 0  # bytes that one thread block may use
    memory: int = 0
    index: int | None = None  # None for a GPU that is not in this machine
    host_arch: str | None = None  # the card's real architecture, if it runs the code path of an older `arch`
    versions: tuple[tuple[str, str], ...] = ()  # of the driver and the libraries

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"

    @property
    def absent(self) -> bool:
        """Whether this GPU is not in the machine. Kernels can then be compiled for it, but not run."""
        return self.is_gpu and self.index is None

    @property
    def runs_triton(self) -> bool:
        return self.arch != "cpu"

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for anything but an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.vendor == "nvidia" else 0

    @property
    def fp8(self) -> Literal["e4m3", "fnuz"] | None:
        """The FP8 type that its matrix instructions take."""
        if self.capability >= 89 or self.arch in ("gfx950", "interpreter"):
            return "e4m3"
        return "fnuz" if self.arch == "gfx942" else None

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80 or self.vendor == "amd" or self.arch == "cpu"

    @property
    def overlaps_launches(self) -> bool:
        """Whether kernels use programmatic dependent launch, and start while the previous kernel runs."""
        return self.capability == 90

    @property
    def triton_options(self) -> dict[str, str]:
        """Options for every Triton launch, which generate code for `arch` but assemble it for `host_arch`."""
        return {"arch": self.arch.replace("_", "")} if self.host_arch else {}

    @property
    def torch(self) -> torch.device:
        if self.absent:
            return torch.device("meta")
        return torch.device(f"cuda:{self.index}") if self.is_gpu else torch.device("cpu")

    def __str__(self) -> str:
        if self.host_arch:
            return f"{self.name} (on the {self.arch} path)"
        return f"{self.name} ({self.arch})" if self.runs_triton else self.name


CPU = Device("cpu", "cpu", "CPU")
INTERPRETER = Device("cpu", "interpreter", "Triton interpreter", sm_count=8, shared_memory=232_448)
