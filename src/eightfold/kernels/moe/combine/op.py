"""The sum over each token's experts, alone or fused with the residual add and the norm after it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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
    gated: bool = False  # and it is a `Gated`

    def describe(self) -> str:
        shared = ", shared" if self.shared else ""
        return f"{self.top_k} of width {self.width}{shared}" + (" and gated" if self.gated else "")

    def private_features(self) -> list[str]:
        return ["a gate on the shared expert"] if self.gated else []


class Gated(NamedTuple):
    """A shared expert's output, each row of which is yet to be multiplied by sigmoid(x @ weight')."""

    output: Tensor
    x: Tensor  # like `output`
    weight: Tensor  # [1, width]


def combine(pairs: Tensor, shared: Tensor | Gated | None) -> Tensor:
    """Sums contiguous [M, top_k, width] over its middle axis, and adds the shared expert's [M, width]."""
    total = pairs.float().sum(1)
    if isinstance(shared, Gated):
        gates = (shared.x.float() * shared.weight).sum(1, keepdim=True).sigmoid()
        total = total + gates * shared.output
    elif shared is not None:
        total = total + shared
    return total.to(pairs.dtype)


def _chained(combine: Run, add_norm: Run, pairs: Tensor, shared: Tensor | Gated | None, *rest: Any) -> Any:
    """`combine`, then `add_norm` on its result with the `rest` of its arguments."""
    return add_norm(combine(pairs, shared), *rest)


def _combine_inputs(problem: CombineProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    width = problem.width
    pairs = draw.activations(tokens * problem.top_k, width, problem.dtype).view(tokens, problem.top_k, -1)
    if not problem.shared:
        return pairs, None
    shared = draw.activations(tokens, width, problem.dtype)
    if not problem.gated:
        return pairs, shared
    x = draw.normal(tokens, width).to(problem.dtype)
    weight = (2 * width**-0.5 * draw.normal(1, width)).to(problem.dtype)
    return pairs, Gated(shared, x, weight)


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
