"""The gated MLP."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.fp8 import Quantized
from eightfold.kernels.silu import SILU_MUL, SILU_MUL_QUANTIZE, SiluProblem
from eightfold.layers.linear import Linear


class MlpTraits(NamedTuple):
    width: int
    bias: bool = False


class GatedMLP:
    def __init__(self, source: WeightSource, name: str, hidden: int, traits: MlpTraits) -> None:
        width, bias = traits
        self.first = Linear.declare(
            source, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, bias
        )
        self.down = Linear.declare(source, {f"{name}.down_proj": hidden}, width, bias)
        self._problem = SiluProblem(dtype=source.dtype, width=width)

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.first.bind(plan, buckets)
        self.down.bind(plan, buckets)
        self._silu = self.down.bind_producer(plan, SILU_MUL, SILU_MUL_QUANTIZE, self._problem)

    def load(self) -> None:
        self.first.load()
        self.down.load()

    def __call__(self, x: Tensor | Quantized, bucket: int) -> Tensor:
        return self.down(self._silu[bucket].run(self.first(x, bucket)), bucket)
