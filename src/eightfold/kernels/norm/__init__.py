"""The residual add and the RMS norm that follows it, alone or with the result quantized."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, Residual, build_from
from eightfold.kernels.common import rounding_tolerance, triton_objections
from eightfold.kernels.fp8 import Quantized, quantize
from eightfold.kernels.quantize import then_quantize


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` and `residual` are contiguous [M, width]. Returns the norm of their sum, and the sum."""
    residual = x + residual
    return rms_norm(residual, weight, eps).to(x.dtype), residual


def add_norm_quantize(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Quantized, Tensor]:
    normed, residual = add_norm(x, residual, weight, eps)
    return quantize(normed), residual


def make_inputs(problem: NormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x, residual = (draw.activations(tokens, problem.width, problem.dtype) for _ in range(2))
    # An epsilon as small as a real model's would go unnoticed if a kernel dropped it.
    return x, residual, draw.uniform(0.3, 1.7, problem.width).to(problem.dtype), 0.3


ADD_NORM = Op(
    name="add_norm",
    reference=add_norm,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable")),),
    residual=Residual(argument=1, result=1),
)

ADD_NORM_QUANTIZE = then_quantize(
    ADD_NORM,
    add_norm_quantize,
    Kernel("triton", triton_objections, build_from(f"{__name__}.portable", "build_quantizing")),
)
