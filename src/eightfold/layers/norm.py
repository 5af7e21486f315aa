"""The residual add and RMS norm."""

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Binding, Plan
from eightfold.kernels.fp8 import Quantized
from eightfold.kernels.linear import BUCKETS
from eightfold.kernels.norm import ADD_NORM, ADD_NORM_QUANTIZE, NormProblem
from eightfold.layers.linear import Linear


class AddNorm:
    def __init__(self, source: WeightSource, name: str, width: int, eps: float) -> None:
        self._read = source.tensor(f"{name}.weight", width)
        self._problem = NormProblem(dtype=source.dtype, width=width)
        self._eps = eps
        self._bindings: list[Binding] = []

    def bind(self, plan: Plan, consumer: Linear | None = None) -> None:
        """With no consumer the result is never quantized."""
        if consumer is None:
            self._bindings = [plan.bind(ADD_NORM, self._problem)] * len(BUCKETS)
        else:
            self._bindings = consumer.bind_producer(plan, ADD_NORM, ADD_NORM_QUANTIZE, self._problem)

    def load(self) -> None:
        self._weight = self._read()

    def __call__(self, x: Tensor, residual: Tensor, bucket: int = 0) -> tuple[Tensor | Quantized, Tensor]:
        """Returns the norm of `x + residual`, and that sum."""
        normed, total = self._bindings[bucket].run(x, residual, self._weight, self._eps)
        return normed, total
