"""The output gates of attention and of Gated DeltaNet. All tensors are contiguous."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, quantize
from eightfold.kernels.rowwise.op import then_quantize

_TRITON = "eightfold.kernels.gates.triton"


@dataclass(frozen=True, kw_only=True)
class GateProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


@dataclass(frozen=True, kw_only=True)
class GatedNormProblem(Problem):
    heads: int
    head_size: int
    projected_width: int  # of the tensor whose last columns are the gates

    def describe(self) -> str:
        return f"{self.heads} heads of {self.head_size}"


def sigmoid_mul(x: Tensor, gates: Tensor) -> Tensor:
    """Both are [M, width]."""
    return (x.float() * gates.float().sigmoid()).to(x.dtype)


def gated_norm(x: Tensor, projected: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMSNorm of each head of `x`, times SiLU of the last columns of `projected`.

    `weight` is float32 [head size].
    """
    heads = x.float().unflatten(1, (-1, len(weight)))
    normed: Tensor = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps) * weight
    return (normed.flatten(1) * F.silu(projected[:, -x.shape[1] :].float())).to(x.dtype)


def sigmoid_mul_quantize(x: Tensor, gates: Tensor) -> Quantized:
    return quantize(sigmoid_mul(x, gates))


def gated_norm_quantize(x: Tensor, projected: Tensor, weight: Tensor, eps: float) -> Quantized:
    return quantize(gated_norm(x, projected, weight, eps))


def _quantizing_norm_objections(problem: GatedNormProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.head_size != GROUP:
        objections.append(f"for heads of {GROUP} only")
    return objections


def _sigmoid_mul_inputs(problem: GateProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    gates = (3 * draw.normal(tokens, problem.width)).to(problem.dtype)
    return draw.activations(tokens, problem.width, problem.dtype), gates


def _gated_norm_inputs(problem: GatedNormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x = draw.activations(tokens, problem.heads * problem.head_size, problem.dtype)
    projected = (2 * draw.normal(tokens, problem.projected_width)).to(problem.dtype)
    return x, projected, draw.uniform(0.3, 1.7, problem.head_size), 0.3


SIGMOID_MUL = Op(
    name="sigmoid_mul",
    reference=sigmoid_mul,
    make_inputs=_sigmoid_mul_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_sigmoid_mul")),),
)

GATED_NORM = Op(
    name="gated_norm",
    reference=gated_norm,
    make_inputs=_gated_norm_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_gated_norm")),),
)

SIGMOID_MUL_QUANTIZE = then_quantize(
    SIGMOID_MUL,
    sigmoid_mul_quantize,
    Kernel("triton", triton_objections, build_from(_TRITON, "build_sigmoid_mul_quantizing")),
)

GATED_NORM_QUANTIZE = then_quantize(
    GATED_NORM,
    gated_norm_quantize,
    Kernel("triton", _quantizing_norm_objections, build_from(_TRITON, "build_gated_norm_quantizing")),
)
