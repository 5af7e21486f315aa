"""What kernels may know about the hardware."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from eightfold.errors import EightfoldError


@dataclass(frozen=True)
class Device:
    """A processor, as a plain value that tests can make up."""

    vendor: Literal["cpu", "nvidia", "amd"]
    arch: str  # "sm_90", "gfx942", "cpu", or "interpreter" for Triton's interpreter on the CPU
    name: str
    sm_count: int = 1
    shared_memory: int = 0  # bytes that one block may use
    index: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"

    @property
    def runs_triton(self) -> bool:
        return self.arch != "cpu"

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for anything but an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.vendor == "nvidia" else 0

    @property
    def has_fp8(self) -> bool:
        """Whether Triton has an e4m3 type here, and a matrix instruction for it."""
        return self.capability >= 89 or self.arch in ("gfx950", "interpreter")

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80 or self.vendor == "amd" or self.arch == "cpu"

    @property
    def torch(self) -> torch.device:
        return torch.device("cuda", self.index) if self.is_gpu else torch.device("cpu")

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})" if self.runs_triton else self.name


CPU = Device("cpu", "cpu", "CPU")
INTERPRETER = Device("cpu", "interpreter", "Triton interpreter", sm_count=8, shared_memory=232_448)


def find_device(name: str = "auto") -> Device:
    """The device called `name`: auto, cpu, cuda or cuda:N."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if not match:
        raise EightfoldError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise EightfoldError(
            f"Device {name!r} was asked for, but PyTorch {torch.__version__} sees no GPU. "
            "Check the driver and that this PyTorch build has CUDA, or use device cpu."
        )
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise EightfoldError(f"There is no {name}: PyTorch sees {torch.cuda.device_count()} GPU(s).")
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        return Device("amd", arch, card.name, card.multi_processor_count, card.shared_memory_per_block, index)
    arch = f"sm_{card.major}{card.minor}"
    return Device(
        "nvidia", arch, card.name, card.multi_processor_count, card.shared_memory_per_block_optin, index
    )
