"""The sum over a token's experts, with the residual add and norm that follow it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, Residual, Run, build_from
from eightfold.kernels.common import triton_objections
from eightfold.kernels.experts import COMBINE, CombineProblem
from eightfold.kernels.norm import ADD_NORM, ADD_NORM_QUANTIZE, NormProblem


def _chained(combine: Run, add_norm: Run, pairs: Tensor, shared: Tensor | None, *rest: Any) -> Any:
    """`combine`, then `add_norm` on its result with the `rest` of its arguments."""
    return add_norm(combine(pairs, shared), *rest)


def _norm_problem(problem: CombineProblem) -> NormProblem:
    return NormProblem(dtype=problem.dtype, width=problem.width)


def make_inputs(problem: CombineProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    rest = ADD_NORM.make_inputs(_norm_problem(problem), tokens, False, draw)[1:]
    return *COMBINE.make_inputs(problem, tokens, False, draw), *rest


def _unfused(norm: Op, problem: CombineProblem, bind: Callable[[Op, Problem], Run]) -> Run:
    return partial(_chained, bind(COMBINE, problem), bind(norm, _norm_problem(problem)))


COMBINE_NORM = Op(
    name="combine_norm",
    reference=partial(_chained, COMBINE.reference, ADD_NORM.reference),
    make_inputs=make_inputs,
    tolerance=ADD_NORM.tolerance,
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable")),),
    unfused=partial(_unfused, ADD_NORM),
    parts=(COMBINE, ADD_NORM),
    residual=Residual(argument=2, result=1),
)

COMBINE_NORM_QUANTIZE = Op(
    name="combine_norm_quantize",
    reference=partial(_chained, COMBINE.reference, ADD_NORM_QUANTIZE.reference),
    make_inputs=make_inputs,
    tolerance=ADD_NORM.tolerance,
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable", "build_quantizing")),),
    unfused=partial(_unfused, ADD_NORM_QUANTIZE),
    parts=(COMBINE, ADD_NORM, ADD_NORM_QUANTIZE),
    cancels=True,
    residual=COMBINE_NORM.residual,
)
