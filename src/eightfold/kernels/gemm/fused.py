"""Fused GEMMs: with the residual add and RMSNorm before them, or `silu_mul` after them, or both.

A gated op takes the arguments of its GEMM, and then its activation unless that is SiLU. The first half of its
weight's rows is the gate.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Run, build_from, tilings_from
from eightfold.kernels.common.fp8 import GROUP, Quantized, quantize
from eightfold.kernels.gemm.four_bit import objections as four_bit
from eightfold.kernels.gemm.objections import sm90_objections
from eightfold.kernels.gemm.op import (
    DENSE_SM90,
    DENSE_STREAM,
    LINEAR,
    LinearProblem,
    gemm_tolerance,
    linear,
    sm90_w4a16_kernel,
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
    Activation,
    NormProblem,
    named_unless_silu,
    silu_mul,
)

_MakeInputs = Callable[[Any, int, bool, Draw], tuple[Any, ...]]


def _split(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], Activation]:
    """A gated op's arguments, as those of its GEMM and the activation."""
    has_activation = isinstance(arguments[-1], str)
    return (arguments[:-1], arguments[-1]) if has_activation else (arguments, "silu")


def gated_linear(*arguments: Any) -> Tensor:
    gemm, activation = _split(arguments)
    return silu_mul(linear(*gemm), activation)


def gated_linear_quantize(*arguments: Any) -> Quantized:
    return quantize(gated_linear(*arguments))


def grouped_gated_linear(*arguments: Any) -> Tensor:
    gemm, activation = _split(arguments)
    return silu_mul(grouped_linear(*gemm), activation)


def grouped_gated_linear_quantize(*arguments: Any) -> Quantized:
    return quantize(grouped_gated_linear(*arguments))


def norm_linear(x: Tensor, residual: Tensor, norm: Tensor, eps: float, *rest: Any) -> tuple[Tensor, Tensor]:
    """`add_norm`, then `linear` with the `rest` of its arguments. Returns that, and `x + residual`.

    The GEMM's input is rounded before the division by the RMS, so a kernel can start before it knows the RMS.
    """
    new_residual = x + residual
    inverse_rms = torch.rsqrt(new_residual.float().square().mean(-1, keepdim=True) + eps)
    return linear((new_residual * norm) * inverse_rms, *rest), new_residual


def norm_gated_linear(*arguments: Any) -> tuple[Tensor, Tensor]:
    gemm, activation = _split(arguments)
    gate_up, new_residual = norm_linear(*gemm)
    return silu_mul(gate_up, activation), new_residual


def _normed_inputs(problem: LinearProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    norm_problem = NormProblem(dtype=problem.dtype, width=problem.k)
    norm_inputs = ADD_NORM.make_inputs(norm_problem, tokens, False, draw)
    _x, *linear_inputs = LINEAR.make_inputs(problem, tokens, False, draw)
    return *norm_inputs, *linear_inputs


def _quantizing_objections(problem: LinearProblem, device: Device) -> list[str]:
    objections = sm90_objections(problem, device)
    block_rows = problem.block[0] if problem.block else 1
    # The up half must start where a run of rows with one scale does.
    multiple = max(math.gcd(block_rows, GROUP), 16) if block_rows < problem.n else 16
    if problem.n // 2 % multiple:
        objections.append(f"needs a width that is a multiple of {multiple}")
    if problem.bias:
        objections.append("adds no bias")
    if not objections and not isinstance(problem, GroupedProblem) and not gating_pays(problem, device):
        objections.append("its wide tiles would leave too many SMs idle")
    return objections


def _gated_tolerance(problem: LinearProblem, takes_fp8: bool) -> float:
    return LINEAR.tolerance(problem, takes_fp8) + SILU_MUL.tolerance(problem, takes_fp8)


def _with_activation(make_inputs: _MakeInputs) -> _MakeInputs:
    def gated_inputs(problem: LinearProblem, tokens: int, takes_fp8: bool, draw: Draw) -> tuple[Any, ...]:
        return *make_inputs(problem, tokens, takes_fp8, draw), *named_unless_silu(problem.gate_activation)

    return gated_inputs


def _build_gated(build: Callable[..., Run], problem: LinearProblem, device: Device, **options: Any) -> Run:
    """The activation is compiled into the kernel, which takes only its GEMM's arguments."""
    run = build(problem, device, **options)
    return run if problem.gate_activation == "silu" else lambda *arguments: run(*arguments[:-1])


def _gated(reference: Run, gemm: Op, *kernels: Kernel, quantizes: bool = False) -> Op:
    """The op that fuses `gemm` with the `silu_mul` after it. It is named after `reference`."""
    is_grouped = gemm is GROUPED_LINEAR
    return replace(
        gemm,
        name=reference.__name__,
        reference=reference,
        make_inputs=_with_activation(gemm.make_inputs),
        typical_inputs=_with_activation(gemm.typical_inputs) if gemm.typical_inputs else None,
        tolerance=_gated_tolerance,
        kernels=tuple(replace(kernel, build=partial(_build_gated, kernel.build)) for kernel in kernels),
        reference_given_result=partial(reference_ignoring_unlisted_rows, reference) if is_grouped else None,
        sums_may_cancel=quantizes,
        alias=None,
    )


def _sm90_gated_kernel(module: str) -> Kernel:
    build = build_from(module, "build_gated")
    return Kernel("cuda_sm90", _quantizing_objections, build, takes_fp8=True)


def _four_bit_kernel(**form: bool) -> Kernel:
    objections = partial(four_bit.fused_objections, norm=form.get("norm", False))
    return Kernel("stream_w4a16", objections, partial(build_from(four_bit.CUDA), **form))


GATED_LINEAR = _gated(
    gated_linear,
    LINEAR,
    sm90_w4a16_kernel(gated=True),
    _four_bit_kernel(gated=True),
    streaming_kernel(DENSE_STREAM, gated=True),
)

GROUPED_GATED_LINEAR = _gated(
    grouped_gated_linear,
    GROUPED_LINEAR,
    sm90_w4a16_kernel(gated=True, grouped=True),
    _four_bit_kernel(gated=True),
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

NORM_GATED_LINEAR = _gated(
    norm_gated_linear,
    NORM_LINEAR,
    _four_bit_kernel(norm=True, gated=True),
    streaming_kernel(DENSE_STREAM, norm=True, gated=True),
)
