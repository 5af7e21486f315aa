"""Choosing a kernel for each problem. Nothing here knows about any one operation."""

from eightfold.dispatch.draw import Draw
from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import (
    ANY_TOKENS,
    Alias,
    Bucket,
    Kernel,
    Op,
    Problem,
    Residual,
    Run,
    build_from,
    tilings_from,
)
from eightfold.dispatch.plan import Binding, Plan

__all__ = [
    "ANY_TOKENS",
    "Alias",
    "Binding",
    "Bucket",
    "Device",
    "Draw",
    "Kernel",
    "Op",
    "Plan",
    "Problem",
    "Residual",
    "Run",
    "build_from",
    "tilings_from",
]
