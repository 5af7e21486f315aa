"""What follows a mixture. Its experts' rows are summed inside the next norm, and never stored as one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.moe.op import COMBINE_NORM, COMBINE_NORM_QUANTIZE, CombineProblem
from eightfold.layers.linear import Linear
from eightfold.layers.norm import AddNorm


class ExpertRows(NamedTuple):
    pairs: Tensor  # [M, top_k, hidden]
    shared: Tensor | None  # [M, hidden]


class CombinedNorm:
    """As `AddNorm`."""

    def __init__(self, problem: CombineProblem, norm: AddNorm) -> None:
        self._problem, self._norm = problem, norm

    def bind(self, plan: Plan) -> None:
        self._binding = plan.bind(COMBINE_NORM, self._problem)

    def load(self) -> None:
        self._norm.load()

    def __call__(self, x: ExpertRows, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed, total = self._binding.run(*x, residual, self._norm.weight, self._norm.eps)
        return normed, total


class CombinedLinear:
    """As `NormedLinear`."""

    def __init__(self, problem: CombineProblem, norm: AddNorm, linear: Linear) -> None:
        self._problem, self._norm, self.linear = problem, norm, linear

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.linear.bind(plan, buckets)
        self._norms = self.linear.bind_producer(plan, COMBINE_NORM, COMBINE_NORM_QUANTIZE, self._problem)

    def load(self) -> None:
        self._norm.load()
        self.linear.load()

    def __call__(
        self, x: ExpertRows, residual: Tensor, bucket: Bucket, adapters: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self._norms[bucket].run(*x, residual, self._norm.weight, self._norm.eps)
        return self.linear(normed, bucket, adapters), residual
