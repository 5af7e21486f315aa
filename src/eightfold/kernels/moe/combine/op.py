"""The sum over each token's experts, alone or fused with the residual add and the norm after it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, Residual, Run, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.rowwise.op import ADD_NORM, ADD_NORM_QUANTIZE, NormProblem

_TRITON = "eightfold.kernels.moe.combine.triton"


@dataclass(frozen=True, kw_only=True)
class CombineProblem(Problem):
    width: int
    top_k: int
    shared: bool  # there is a shared expert's output to add

    def describe(self) -> str:
        return f"{self.top_k} of width {self.width}" + (", shared" if self.shared else "")


def combine(pairs: Tensor, shared: Tensor | None) -> Tensor:
    """Sums contiguous [M, top_k, width] over its middle axis, and adds the shared expert's [M, width]."""
    total = pairs.float().sum(1)
    if shared is not None:
        total = total + shared
    return total.to(pairs.dtype)


def _chained(combine: Run, add_norm: Run, pairs: Tensor, shared: Tensor | None, *rest: Any) -> Any:
    """`combine`, then `add_norm` on its result with the `rest` of its arguments."""
    return add_norm(combine(pairs, shared), *rest)


def _combine_inputs(problem: CombineProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    pairs = draw.activations(tokens * problem.top_k, problem.width, problem.dtype)
    shared = draw.activations(tokens, problem.width, problem.dtype) if problem.shared else None
    return pairs.view(tokens, problem.top_k, -1), shared


def _norm_problem(problem: CombineProblem) -> NormProblem:
    return NormProblem(dtype=problem.dtype, width=problem.width)


def _combine_norm_inputs(problem: CombineProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    _x, residual, weight, eps = ADD_NORM.make_inputs(_norm_problem(problem), tokens, False, draw)
    pairs, shared = _combine_inputs(problem, tokens, False, draw)
    return pairs, shared, residual, weight, eps


COMBINE = Op(
    name="combine",
    reference=combine,
    make_inputs=_combine_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_combine")),),
)

COMBINE_NORM = Op(
    name="combine_norm",
    reference=partial(_chained, COMBINE.reference, ADD_NORM.reference),
    make_inputs=_combine_norm_inputs,
    tolerance=ADD_NORM.tolerance,
    kernels=(Kernel("triton", triton_objections, build_from(_TRITON, "build_combine_norm")),),
    residual=Residual(argument=2, result=1),
)

COMBINE_NORM_QUANTIZE = Op(
    name="combine_norm_quantize",
    reference=partial(_chained, COMBINE.reference, ADD_NORM_QUANTIZE.reference),
    make_inputs=_combine_norm_inputs,
    tolerance=ADD_NORM.tolerance,
    kernels=(
        Kernel(
            "triton",
            triton_objections,
            build_from(_TRITON, "build_combine_norm_quantizing"),
        ),
    ),
    sums_may_cancel=True,
    residual=COMBINE_NORM.residual,
)
