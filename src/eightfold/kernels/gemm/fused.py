"""Fused GEMMs: with the residual add and RMSNorm before them, or the SiLU-multiply after them, or both.

A gated op takes the arguments of its GEMM. The first half of its weight's rows is the gate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Run, build_from, tilings_from
from eightfold.kernels.common.fp8 import GROUP, Quantized
from eightfold.kernels.gemm.four_bit import objections as four_bit
from eightfold.kernels.gemm.objections import sm90_objections
from eightfold.kernels.gemm.op import (
    DENSE_SM90,
    DENSE_STREAM,
    LINEAR,
    LinearProblem,
    gemm_tolerance,
    linear,
    streaming_kernel,
)
from eightfold.kernels.gemm.sm90.tiles import gating_pays
from eightfold.kernels.moe.op import (
    GROUPED_CUDA,
    GROUPED_LINEAR,
    GroupedProblem,
    grouped_linear,
    reference_ignoring_unlisted_rows,
    without_bias,
)
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    SILU_MUL,
    NormProblem,
    silu_mul,
    silu_mul_quantize,
)


def gated_linear(*arguments: Any) -> Tensor:
    return silu_mul(linear(*arguments))


def gated_linear_quantize(*arguments: Any) -> Quantized:
    return silu_mul_quantize(linear(*arguments))


def grouped_gated_linear(*arguments: Any) -> Tensor:
    return silu_mul(grouped_linear(*arguments))


def grouped_gated_linear_quantize(*arguments: Any) -> Quantized:
    return silu_mul_quantize(grouped_linear(*arguments))


def norm_linear(x: Tensor, residual: Tensor, norm: Tensor, eps: float, *rest: Any) -> tuple[Tensor, Tensor]:
    """`add_norm`, then `linear` with the `rest` of its arguments. Returns that, and `x + residual`.

    The GEMM's input is rounded before the division by the RMS, so a kernel can start before it knows the RMS.
    """
    new_residual = x + residual
    inverse_rms = torch.rsqrt(new_residual.float().square().mean(-1, keepdim=True) + eps)
    return linear((new_residual * norm) * inverse_rms, *rest), new_residual


def norm_gated_linear(*arguments: Any) -> tuple[Tensor, Tensor]:
    gate_up, new_residual = norm_linear(*arguments)
    return silu_mul(gate_up), new_residual


def _normed_inputs(problem: LinearProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    norm_problem = NormProblem(dtype=problem.dtype, width=problem.k)
    norm_inputs = ADD_NORM.make_inputs(norm_problem, tokens, False, draw)
    _x, *linear_inputs = LINEAR.make_inputs(problem, tokens, False, draw)
    return *norm_inputs, *linear_inputs


def _quantizing_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = sm90_objections(problem, device)
    if problem.n % (2 * GROUP):
        objections.append(f"needs a width of whole groups of {GROUP}")
    if problem.bias:
        objections.append("adds no bias")
    if not objections and not isinstance(problem, GroupedProblem) and not gating_pays(problem, device):
        objections.append("its wide tiles would leave too many SMs idle")
    return objections


def _gated_tolerance(problem: LinearProblem, takes_fp8: bool) -> float:
    return LINEAR.tolerance(problem, takes_fp8) + SILU_MUL.tolerance(problem, takes_fp8)


def _gated(reference: Run, gemm: Op, *kernels: Kernel, quantizes: bool = False) -> Op:
    """The op that fuses `gemm` with the SiLU-multiply after it. It is named after `reference`."""
    is_grouped = gemm is GROUPED_LINEAR
    return replace(
        gemm,
        name=reference.__name__,
        reference=reference,
        tolerance=_gated_tolerance,
        kernels=kernels,
        reference_given_result=partial(reference_ignoring_unlisted_rows, reference) if is_grouped else None,
        sums_may_cancel=quantizes,
        alias=None,
    )


def _sm90_gated_kernel(module: str) -> Kernel:
    build = build_from(module, "build_gated")
    return Kernel("cuda_sm90", _quantizing_objections, build, takes_fp8=True)


def _four_bit_kernel(function: str = "build", **form: bool) -> Kernel:
    objections = partial(four_bit.fused_objections, norm=form.get("norm", False))
    return Kernel("stream_w4a16", objections, partial(build_from(four_bit.CUDA, function), **form))


GATED_LINEAR = _gated(
    gated_linear, LINEAR, _four_bit_kernel(gated=True), streaming_kernel(DENSE_STREAM, gated=True)
)

GROUPED_GATED_LINEAR = _gated(
    grouped_gated_linear,
    GROUPED_LINEAR,
    _four_bit_kernel("build_grouped", gated=True),
    without_bias(streaming_kernel(GROUPED_CUDA, gated=True)),
)

GATED_LINEAR_QUANTIZE = _gated(
    gated_linear_quantize,
    LINEAR,
    replace(_sm90_gated_kernel(DENSE_SM90), served_tilings=tilings_from(DENSE_SM90, "served_gated_tilings")),
    quantizes=True,
)

GROUPED_GATED_LINEAR_QUANTIZE = _gated(
    grouped_gated_linear_quantize,
    GROUPED_LINEAR,
    _sm90_gated_kernel(GROUPED_CUDA),
    quantizes=True,
)

NORM_LINEAR = Op(
    name="norm_linear",
    reference=norm_linear,
    make_inputs=_normed_inputs,
    tolerance=gemm_tolerance,
    kernels=(_four_bit_kernel(norm=True), streaming_kernel(DENSE_STREAM, norm=True)),
    residual=ADD_NORM.residual,
)

NORM_GATED_LINEAR = Op(
    name="norm_gated_linear",
    reference=norm_gated_linear,
    make_inputs=_normed_inputs,
    tolerance=GATED_LINEAR.tolerance,
    kernels=(_four_bit_kernel(norm=True, gated=True), streaming_kernel(DENSE_STREAM, norm=True, gated=True)),
    residual=ADD_NORM.residual,
)
