"""Pieces that every op's contract shares: objections and tolerances."""

import importlib.util

import torch

from eightfold.dispatch import Device, Problem


def rounding_tolerance(roundings: float) -> dict[torch.dtype, float]:
    """Allows `roundings` units in the last place of a 16-bit type, and a float32 sum in another order."""
    tolerance = {dtype: roundings * torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)}
    return tolerance | {torch.float32: 1e-4}


def triton_objections(problem: Problem, device: Device) -> list[str]:
    """What stands against any Triton kernel."""
    if not device.runs_triton:
        return ["needs a GPU"]
    objections = []
    if importlib.util.find_spec("triton") is None:
        objections.append("Triton is not installed")
    if problem.dtype == torch.bfloat16 and not device.has_bf16:
        objections.append(f"{device.arch} has no bfloat16")
    return objections
