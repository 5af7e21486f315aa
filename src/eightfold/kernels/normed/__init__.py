"""A GEMM with the residual add and RMS norm folded into its start."""

from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Op
from eightfold.kernels.gated import GATED_LINEAR
from eightfold.kernels.linear import LINEAR, LinearProblem, gemm_tolerance, linear, streaming_kernel
from eightfold.kernels.norm import ADD_NORM, NormProblem
from eightfold.kernels.silu import silu_mul


def norm_linear(x: Tensor, residual: Tensor, norm: Tensor, eps: float, *rest: Any) -> tuple[Tensor, Tensor]:
    """`add_norm`, then `linear` with the `rest` of its arguments. Returns that, and `x + residual`.

    The GEMM's input is rounded before it is divided by the RMS, not after, so a kernel can start without it.
    """
    total = x + residual
    shrink = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + eps)
    return linear((total * norm) * shrink, *rest), total


def norm_gated_linear(*arguments: Any) -> tuple[Tensor, Tensor]:
    gate_up, total = norm_linear(*arguments)
    return silu_mul(gate_up), total


def make_inputs(problem: LinearProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    first = ADD_NORM.make_inputs(NormProblem(dtype=problem.dtype, width=problem.k), tokens, False, draw)
    return *first, *LINEAR.make_inputs(problem, tokens, False, draw)[1:]


NORM_LINEAR = Op(
    name="norm_linear",
    reference=norm_linear,
    make_inputs=make_inputs,
    tolerance=gemm_tolerance,
    kernels=(streaming_kernel("linear", norm=True),),
    base=LINEAR,
    parts=(ADD_NORM, LINEAR),
    residual=ADD_NORM.residual,
)

NORM_GATED_LINEAR = Op(
    name="norm_gated_linear",
    reference=norm_gated_linear,
    make_inputs=make_inputs,
    tolerance=GATED_LINEAR.tolerance,
    kernels=(streaming_kernel("linear", norm=True, gated=True),),
    base=LINEAR,
    parts=(ADD_NORM, *GATED_LINEAR.parts),
    residual=ADD_NORM.residual,
)
