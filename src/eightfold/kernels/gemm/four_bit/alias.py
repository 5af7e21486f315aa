"""The names `linear_4bit` and `grouped_linear_4bit`, under which users meet GEMMs with 4-bit weights.

A kernel that is registered under them takes a bitsandbytes weight as `weight`, `scale` and `coding`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from eightfold.dispatch import Alias, Kernel, Run
from eightfold.kernels.gemm.four_bit.codes import E2M1, INT4, UINT4, Table
from eightfold.kernels.gemm.weight import Weight, WeightFormat

if TYPE_CHECKING:
    from eightfold.kernels.gemm.op import LinearProblem


class Coding(NamedTuple):
    table: Table
    group: int  # how many columns share a scale


def coded_weight(codes: Tensor, scale: Tensor, coding: Coding) -> Weight:
    table, group = coding
    return Weight(WeightFormat((1, group), table), codes, scale)


def four_bit_alias(reference: Run, *kernels: Kernel) -> Alias:
    """The alias that is named after `reference`, for the `kernels` that take 4-bit weights."""
    return Alias(reference.__name__, reference, kernels, _is_four_bit, _private_features, _arguments)


def _is_four_bit(problem: "LinearProblem") -> bool:
    return problem.table is not None


def _private_features(problem: "LinearProblem") -> list[str]:
    features = problem.features_besides_format()
    if problem.table in (INT4, UINT4, E2M1):
        features.append("4-bit formats other than bitsandbytes")
    return features


def _arguments(x: Tensor, weight: Weight, _scale: None, _block: None, *rest: Any) -> tuple[Any, ...]:
    """From the arguments of `linear` or `grouped_linear` to those of its alias."""
    assert weight.format.table is not None
    return x, weight.values, weight.scale, Coding(weight.format.table, weight.format.group), *rest
