"""The residual add and RMS norm, alone or with the linear layer that reads them."""

from collections.abc import Sequence

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.rowwise.op import ADD_NORM, ADD_NORM_QUANTIZE, NormProblem
from eightfold.layers.linear import Linear


class AddNorm:
    def __init__(self, source: WeightSource, name: str, width: int, eps: float) -> None:
        self._read = source.tensor(f"{name}.weight", width)
        self.problem, self.eps = NormProblem(dtype=source.dtype, width=width), eps

    def bind(self, plan: Plan) -> None:
        self._binding = plan.bind(ADD_NORM, self.problem)

    def load(self) -> None:
        self.weight = self._read()

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum."""
        normed, total = self._binding.run(x, residual, self.weight, self.eps)
        return normed, total


class NormFor:
    """A norm that leaves its result in the form that a bound linear layer takes."""

    def __init__(self, plan: Plan, norm: AddNorm, linear: Linear) -> None:
        self._norm = norm
        self._bindings = linear.bind_producer(plan, ADD_NORM, ADD_NORM_QUANTIZE, norm.problem)

    def __call__(self, x: Tensor, residual: Tensor, bucket: Bucket) -> tuple[Tensor | Quantized, Tensor]:
        normed, total = self._bindings[bucket].run(x, residual, self._norm.weight, self._norm.eps)
        return normed, total


class NormedLinear:
    """One kernel where there is one."""

    def __init__(self, norm: AddNorm, linear: Linear) -> None:
        self._norm, self.linear = norm, linear

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self._fused = {bucket: self.linear.bind_with_norm(plan, bucket) for bucket in buckets}
        self.linear.bind(plan, [bucket for bucket in buckets if not self._fused[bucket]])
        self._apart = NormFor(plan, self._norm, self.linear)

    def load(self) -> None:
        self._norm.load()
        self.linear.load()

    def __call__(
        self, x: Tensor, residual: Tensor, bucket: Bucket, adapters: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the linear layer's result, and `x + residual`."""
        if fused := self._fused[bucket]:
            arguments = x, residual, self._norm.weight, self._norm.eps
            return self.linear.after_norm(fused, arguments, bucket, adapters)
        normed, residual = self._apart(x, residual, bucket)
        return self.linear(normed, bucket, adapters), residual
