"""The norms where an FFN's two branches start, and where they join. Rows are contiguous [M, width]."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, Residual, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import Quantized, quantize
from eightfold.kernels.moe.combine.op import COMBINE, CombineProblem, combine
from eightfold.kernels.rowwise.op import (
    ADD_NORM,
    NORM,
    NormProblem,
    PlainNormProblem,
    norm,
    rms_norm,
    then_quantize,
)


@dataclass(frozen=True, kw_only=True)
class BranchProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


@dataclass(frozen=True, kw_only=True)
class CombineJoinProblem(Problem):
    width: int
    top_k: int
    scaled: bool  # as in `add_norm`

    def describe(self) -> str:
        return f"{self.top_k} of width {self.width}" + (", scaled" if self.scaled else "")


def norm_twice(x: Tensor, weight: Tensor, other_weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMSNorm of x with each of the two weights."""
    return norm(x, weight, eps), norm(x, other_weight, eps)


def norm_twice_quantize(
    x: Tensor, weight: Tensor, other_weight: Tensor, eps: float
) -> tuple[Quantized, Tensor]:
    first, second = norm_twice(x, weight, other_weight, eps)
    return quantize(first), second


def join(x: Tensor, weight: Tensor, other: Tensor, other_weight: Tensor, eps: float) -> Tensor:
    """The sum of two branches' RMSNorms."""
    return (rms_norm(x, weight, eps) + rms_norm(other, other_weight, eps)).to(x.dtype)


def combine_join_norm(
    pairs: Tensor,
    experts_weight: Tensor,
    other: Tensor,
    other_weight: Tensor,
    join_eps: float,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    output_weight: Tensor,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`combine`, `join`, and then `add_norm` with its output norm. Nothing is rounded before the residual."""
    joined = join(combine(pairs.float(), None), experts_weight, other, other_weight, join_eps)
    total = rms_norm(joined, output_weight, eps) + residual
    new_residual = (total if scale is None else total * scale).to(residual.dtype)
    return norm(new_residual, weight, eps), new_residual


def combine_join_norm_quantize(*arguments: Any) -> tuple[Quantized, Tensor]:
    normed, residual = combine_join_norm(*arguments)
    return quantize(normed), residual


def _join_inputs(problem: BranchProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    norm_problem = PlainNormProblem(dtype=problem.dtype, width=problem.width)
    x, weight, eps, _addend = NORM.make_inputs(norm_problem, tokens, False, draw)
    other, other_weight, *_rest = NORM.make_inputs(norm_problem, tokens, False, draw)
    return x, weight, other, other_weight, eps


def _norm_twice_inputs(problem: BranchProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x, weight, _other, other_weight, eps = _join_inputs(problem, tokens, False, draw)
    return x, weight, other_weight, eps


def _combine_join_inputs(problem: CombineJoinProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    dtype = problem.dtype
    width = problem.width
    combining = CombineProblem(dtype=dtype, width=width, top_k=problem.top_k, shared=False)
    norming = NormProblem(dtype=dtype, width=width, output_norm=True, scaled=problem.scaled)
    return (
        COMBINE.make_inputs(combining, tokens, False, draw)[0],
        *_join_inputs(BranchProblem(dtype=dtype, width=width), tokens, False, draw)[1:],
        *ADD_NORM.make_inputs(norming, tokens, False, draw)[1:],
    )


def _triton(build: str) -> Kernel:
    return Kernel("triton", triton_objections, build_from("eightfold.kernels.branches.triton", build))


NORM_TWICE = Op(
    name="norm_twice",
    reference=norm_twice,
    make_inputs=_norm_twice_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(_triton("build_norm_twice"),),
)

NORM_TWICE_QUANTIZE = then_quantize(NORM_TWICE, norm_twice_quantize, _triton("build_norm_twice_quantizing"))

JOIN = Op(
    name="join",
    reference=join,
    make_inputs=_join_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(_triton("build_join"),),
)

COMBINE_JOIN_NORM = Op(
    name="combine_join_norm",
    reference=combine_join_norm,
    make_inputs=_combine_join_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(_triton("build_combine_join_norm"),),
    residual=Residual(argument=5, result=1),
)

COMBINE_JOIN_NORM_QUANTIZE = then_quantize(
    COMBINE_JOIN_NORM,
    combine_join_norm_quantize,
    _triton("build_combine_join_norm_quantizing"),
    sums_may_cancel=True,
)
