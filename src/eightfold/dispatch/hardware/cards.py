"""Finding the GPU that is here, and describing those that are not."""

import re
from dataclasses import replace
from typing import Any

import torch

from eightfold.console import notice, status
from eightfold.dispatch.hardware.device import CPU, Device
from eightfold.dispatch.hardware.unused_gpu import why_gpu_is_unused
from eightfold.dispatch.hardware.versions import library_versions
from eightfold.errors import EightfoldError, did_you_mean, one_line

# The supported architectures, and the shared memory that one block may use on each.
SHARED_MEMORY = {
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx90a": 65_536,
    "gfx942": 65_536,
    "gfx950": 163_840,
}
# Later generations have instructions of their own, which a newer card does not keep.
_PLAYABLE = ("sm_75", "sm_80", "sm_86", "sm_89")

# Architecture, SMs, and roughly the GiB that a program gets. An architecture's first card stands for it.
CARDS = {
    "t4": ("sm_75", 40, 14.5),
    "rtx2080ti": ("sm_75", 68, 10.5),
    "a100": ("sm_80", 108, 79),
    "a100-40gb": ("sm_80", 108, 39.3),
    "rtx3090": ("sm_86", 82, 23.5),
    "a10": ("sm_86", 72, 22),
    "a6000": ("sm_86", 84, 47.4),
    "rtx4090": ("sm_89", 128, 23.5),
    "l4": ("sm_89", 58, 22),
    "l40s": ("sm_89", 142, 44.3),
    "h100": ("sm_90", 132, 79),
    "h200": ("sm_90", 132, 139),
    "b200": ("sm_100", 148, 178),
    "rtx5090": ("sm_120", 170, 31.3),
    "mi210": ("gfx90a", 104, 64),
    "mi300x": ("gfx942", 304, 192),
    "mi355x": ("gfx950", 256, 288),
}


def find_device(name: str = "auto", arch: str | None = None) -> Device:
    """The device called `name` (auto, cpu, cuda or cuda:N), playing the older `arch` if one is given."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        device = replace(CPU, versions=library_versions("cpu"))
        if name == "auto" and (reason := why_gpu_is_unused()):
            notice(f"Falling back to the CPU. {reason}")
    else:
        device = _gpu(_gpu_index(name))
    return device if arch is None else _playing(device, known_arch(arch))


def announce_device(device: Device) -> None:
    """Every start names its device, so that a run on the wrong one is noticed at once."""
    status(f"Running on {device}, {device.torch}." if device.is_gpu else f"Running on the {device.name}.")


def absent_device(card: str | None = None, arch: str | None = None) -> Device:
    """A card by its name, or one that is typical of an architecture."""
    if card is None:
        card = next(name for name, facts in CARDS.items() if facts[0] == known_arch(arch or ""))
    name = re.sub(r"nvidia|geforce|amd|[ _]", "", card.lower())
    if name not in CARDS:
        raise EightfoldError(
            f"Unknown GPU {card!r}.{did_you_mean(name, CARDS)} Known are {', '.join(CARDS)}."
        )
    own, sm_count, memory = CARDS[name]
    if arch is not None and known_arch(arch) != own:
        raise EightfoldError(f"{name} is {own}, not {arch}. Give --gpu or --arch alone.")
    vendor: Any = "nvidia" if own.startswith("sm_") else "amd"
    versions = library_versions(vendor)
    return Device(vendor, own, name, sm_count, SHARED_MEMORY[own], int(memory * 2**30), versions=versions)


def known_arch(arch: str) -> str:
    """Takes sm_80, sm80, 80 and 8.0 alike."""
    spelt = re.sub(r"^(?:sm_?)?(\d+)\.?(\d)a?$", r"sm_\1\2", arch.lower())
    if spelt not in SHARED_MEMORY:
        raise EightfoldError(f"Unknown architecture {arch!r}. Known are {', '.join(SHARED_MEMORY)}.")
    return spelt


def _gpu_index(name: str) -> int:
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if not match:
        raise EightfoldError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        reason = why_gpu_is_unused() or "None was found in this machine. Use device cpu."
        raise EightfoldError(
            f"Device {name!r} was asked for, but PyTorch {torch.__version__} sees no GPU. {reason}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:  # as in a child that was forked after CUDA had started
        raise EightfoldError(f"PyTorch cannot start the GPU: {one_line(error)}") from error
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise EightfoldError(f"There is no {name}: PyTorch sees {torch.cuda.device_count()} GPU(s).")
    return index


def _gpu(index: int) -> Device:
    card: Any = torch.cuda.get_device_properties(index)
    vendor: Any = "amd" if torch.version.hip else "nvidia"
    return Device(
        vendor,
        arch=card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}",
        name=card.name,
        sm_count=card.multi_processor_count,
        shared_memory=card.shared_memory_per_block
        if torch.version.hip
        else card.shared_memory_per_block_optin,
        memory=card.total_memory,
        index=index,
        versions=library_versions(vendor),
    )


def _playing(device: Device, arch: str) -> Device:
    if arch == device.arch:
        return device
    shared_memory = min(SHARED_MEMORY[arch], device.shared_memory)
    played = replace(device, arch=arch, host_arch=device.arch, shared_memory=shared_memory)
    if arch not in _PLAYABLE or device.vendor != "nvidia" or played.capability > device.capability:
        raise EightfoldError(
            f"{device} cannot run the {arch} path: --arch takes {', '.join(_PLAYABLE)}, on a newer NVIDIA "
            f"card. `eightfold doctor --arch {arch}` compiles for it without running."
        )
    return played
