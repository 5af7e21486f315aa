"""A GEMM with the residual add and RMS norm folded into its start."""

from typing import Any

from torch import Tensor

from eightfold.dispatch import Draw, Op
from eightfold.kernels.gated import GATED_LINEAR, gated_linear
from eightfold.kernels.linear import LINEAR, LinearProblem, gemm_tolerance, linear
from eightfold.kernels.norm import ADD_NORM, NormProblem, add_norm


def norm_linear(x: Tensor, residual: Tensor, norm: Tensor, eps: float, *rest: Any) -> tuple[Tensor, Tensor]:
    """`add_norm`, then `linear` with the `rest` of its arguments. Returns that, and `x + residual`."""
    normed, residual = add_norm(x, residual, norm, eps)
    return linear(normed, *rest), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor, norm: Tensor, eps: float, *rest: Any
) -> tuple[Tensor, Tensor]:
    normed, residual = add_norm(x, residual, norm, eps)
    return gated_linear(normed, *rest), residual


def make_inputs(problem: LinearProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    first = ADD_NORM.make_inputs(NormProblem(dtype=problem.dtype, width=problem.k), tokens, False, draw)
    return *first, *LINEAR.make_inputs(problem, tokens, False, draw)[1:]


NORM_LINEAR = Op(
    name="norm_linear",
    reference=norm_linear,
    make_inputs=make_inputs,
    tolerance=gemm_tolerance,
    kernels=(),
    parts=(ADD_NORM, LINEAR),
)

NORM_GATED_LINEAR = Op(
    name="norm_gated_linear",
    reference=norm_gated_linear,
    make_inputs=make_inputs,
    tolerance=GATED_LINEAR.tolerance,
    kernels=(),
    parts=(ADD_NORM, *GATED_LINEAR.parts),
)
