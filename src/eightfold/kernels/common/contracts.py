"""Objections and tolerances that many ops share."""

import importlib.util
from collections.abc import Callable

import torch

from eightfold.dispatch import Device, Problem


def rounding_tolerance(roundings: float) -> Callable[[Problem, bool], float]:
    """Allows `roundings` units in the last place of a 16-bit type, or in float32 a reordered sum."""

    def tolerance(problem: Problem, takes_fp8: bool) -> float:
        return 1e-4 if problem.dtype == torch.float32 else roundings * torch.finfo(problem.dtype).eps

    return tolerance


def triton_objections(problem: Problem, device: Device) -> list[str]:
    """The objections that apply to every Triton kernel."""
    if not device.runs_triton:
        return ["needs a GPU"]
    objections = []
    if importlib.util.find_spec("triton") is None:
        objections.append("Triton is not installed")
    if problem.dtype == torch.bfloat16 and not device.has_bf16:
        objections.append(f"{device.arch} has no bfloat16")
    return objections
