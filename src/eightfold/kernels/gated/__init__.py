"""A gated MLP's first GEMM with the SiLU-multiply folded into its end, for one weight or for experts.

Each op takes the arguments of its GEMM. The first half of a weight's rows is the gate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from eightfold.dispatch import Device, Kernel, Op, Run, build_from
from eightfold.kernels.experts import GROUPED_LINEAR, GroupedProblem, following_unlisted, grouped_linear
from eightfold.kernels.fp8 import GROUP, Quantized
from eightfold.kernels.linear import LINEAR, LinearProblem, linear, sm90_objections, streaming_kernel
from eightfold.kernels.linear.sm90_tiles import gating_pays
from eightfold.kernels.silu import SILU_MUL, SILU_MUL_QUANTIZE, silu_mul, silu_mul_quantize


def gated_linear(*arguments: Any) -> Tensor:
    return silu_mul(linear(*arguments))


def gated_linear_quantize(*arguments: Any) -> Quantized:
    return silu_mul_quantize(linear(*arguments))


def grouped_gated_linear(*arguments: Any) -> Tensor:
    return silu_mul(grouped_linear(*arguments))


def grouped_gated_linear_quantize(*arguments: Any) -> Quantized:
    return silu_mul_quantize(grouped_linear(*arguments))


def _quantizing_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = sm90_objections(problem, device)
    if problem.n % (2 * GROUP):
        objections.append(f"needs a width of whole groups of {GROUP}")
    if problem.bias:
        objections.append("adds no bias")
    if not objections and not isinstance(problem, GroupedProblem) and not gating_pays(problem, device):
        objections.append("its wide tiles would leave too many SMs idle")
    return objections


def _tolerance(problem: LinearProblem, takes_fp8: bool) -> float:
    return LINEAR.tolerance(problem, takes_fp8) + SILU_MUL.tolerance(problem, takes_fp8)


def _gated(reference: Run, gemm: Op, *kernels: Kernel, quantizes: bool = False) -> Op:
    parts = (gemm, SILU_MUL, SILU_MUL_QUANTIZE) if quantizes else (gemm, SILU_MUL)
    return replace(
        gemm,
        name=reference.__name__,
        reference=reference,
        tolerance=_tolerance,
        kernels=kernels,
        base=gemm,
        parts=parts,
        following=gemm.following and partial(following_unlisted, reference),
        cancels=quantizes,
    )


def _on_hoppers_gemm(package: str) -> Kernel:
    build = build_from(f"eightfold.kernels.{package}.sm90", "build_gated")
    return Kernel("cuda_sm90", _quantizing_objections, build, takes_fp8=True)


GATED_LINEAR = _gated(gated_linear, LINEAR, streaming_kernel("linear", gated=True))
GROUPED_GATED_LINEAR = _gated(grouped_gated_linear, GROUPED_LINEAR, streaming_kernel("experts", gated=True))
GATED_LINEAR_QUANTIZE = _gated(gated_linear_quantize, LINEAR, _on_hoppers_gemm("linear"), quantizes=True)
GROUPED_GATED_LINEAR_QUANTIZE = _gated(
    grouped_gated_linear_quantize, GROUPED_LINEAR, _on_hoppers_gemm("experts"), quantizes=True
)
