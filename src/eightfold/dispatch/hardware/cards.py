"""Finds this machine's GPU, and describes known GPUs that the machine does not have."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from eightfold.console import notice, status
from eightfold.dispatch.hardware.device import CPU, Device, Vendor
from eightfold.dispatch.hardware.unused_gpu import why_gpu_is_unused
from eightfold.dispatch.hardware.versions import library_versions
from eightfold.errors import EightfoldError, did_you_mean, one_line

# The supported architectures, and the shared memory that one thread block may use on each.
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
# A newer GPU can run these code paths. From sm_90 on, each generation has instructions that later ones lack.
_EMULATED_ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89")


class Card(NamedTuple):
    arch: str
    sm_count: int
    memory_gib: float  # roughly what a program can allocate


# The first card of each architecture is the default for that architecture.
CARDS = {
    "t4": Card("sm_75", 40, 14.5),
    "rtx2080ti": Card("sm_75", 68, 10.5),
    "a100": Card("sm_80", 108, 79),
    "a100-40gb": Card("sm_80", 108, 39.3),
    "rtx3090": Card("sm_86", 82, 23.5),
    "a10": Card("sm_86", 72, 22),
    "a10g": Card("sm_86", 80, 22),
    "a6000": Card("sm_86", 84, 47.4),
    "rtx4090": Card("sm_89", 128, 23.5),
    "l4": Card("sm_89", 58, 22),
    "l40s": Card("sm_89", 142, 44.3),
    "h100": Card("sm_90", 132, 79),
    "h200": Card("sm_90", 132, 139),
    "b200": Card("sm_100", 148, 178),
    "rtx5090": Card("sm_120", 170, 31.3),
    "mi210": Card("gfx90a", 104, 64),
    "mi300x": Card("gfx942", 304, 192),
    "mi355x": Card("gfx950", 256, 288),
}


def find_device(name: str = "auto", arch: str | None = None) -> Device:
    """The device called `name` (auto, cpu, cuda or cuda:N), on the code path of an older `arch` if given."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        device = replace(CPU, versions=library_versions("cpu"))
        reason = why_gpu_is_unused() if name == "auto" else None
        if reason:
            notice(f"Falling back to the CPU. {reason}")
    else:
        device = _gpu(_gpu_index(name))
    return device if arch is None else _emulating(device, known_arch(arch))


def announce_device(device: Device) -> None:
    """Every start names its device, so that a run on the wrong one is noticed at once."""
    if device.is_gpu:
        status(f"Running on {device}, {device.torch}.")
    else:
        status(f"Running on the {device.name}.")


def absent_device(card: str | None = None, arch: str | None = None) -> Device:
    """A GPU that is not in this machine: the named card, or else a typical card of the architecture."""
    if card is None:
        card = next(name for name, facts in CARDS.items() if facts.arch == known_arch(arch or ""))
    name = re.sub(r"nvidia|geforce|amd|[ _]", "", card.lower())
    if name not in CARDS:
        raise EightfoldError(
            f"Unknown GPU {card!r}.{did_you_mean(name, CARDS)} Known are {', '.join(CARDS)}."
        )
    facts = CARDS[name]
    if arch is not None and known_arch(arch) != facts.arch:
        raise EightfoldError(f"{name} is {facts.arch}, not {arch}. Give only one of --gpu and --arch.")
    vendor: Vendor = "nvidia" if facts.arch.startswith("sm_") else "amd"
    return Device(
        vendor,
        arch=facts.arch,
        name=name,
        sm_count=facts.sm_count,
        shared_memory=SHARED_MEMORY[facts.arch],
        memory=int(facts.memory_gib * 2**30),
        versions=library_versions(vendor),
    )


def known_arch(arch: str) -> str:
    """Normalizes an architecture's name: sm_80, sm80, 80 and 8.0 all become sm_80."""
    normalized = re.sub(r"^(?:sm_?)?(\d+)\.?(\d)a?$", r"sm_\1\2", arch.lower())
    if normalized not in SHARED_MEMORY:
        raise EightfoldError(f"Unknown architecture {arch!r}. Known are {', '.join(SHARED_MEMORY)}.")
    return normalized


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
    card: Any = torch.cuda.get_device_properties(index)  # its type stub lacks some fields
    vendor: Vendor
    if torch.version.hip:
        vendor = "amd"
        arch = card.gcnArchName.split(":")[0]
        shared_memory = card.shared_memory_per_block
    else:
        vendor = "nvidia"
        arch = f"sm_{card.major}{card.minor}"
        shared_memory = card.shared_memory_per_block_optin
    return Device(
        vendor,
        arch=arch,
        name=card.name,
        sm_count=card.multi_processor_count,
        shared_memory=shared_memory,
        memory=card.total_memory,
        index=index,
        versions=library_versions(vendor),
    )


def _emulating(device: Device, arch: str) -> Device:
    if arch == device.arch:
        return device
    shared_memory = min(SHARED_MEMORY[arch], device.shared_memory)
    emulated = replace(device, arch=arch, host_arch=device.arch, shared_memory=shared_memory)
    if arch not in _EMULATED_ARCHS or device.vendor != "nvidia" or emulated.capability > device.capability:
        raise EightfoldError(
            f"{device} cannot run the {arch} path: --arch takes {', '.join(_EMULATED_ARCHS)}, on a newer "
            f"NVIDIA card. `eightfold doctor --arch {arch}` compiles for it without running."
        )
    return emulated
