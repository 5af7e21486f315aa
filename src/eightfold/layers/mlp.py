"""The gated MLP."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Binding, Bucket, Plan
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.gemm.fused import GATED_LINEAR, GATED_LINEAR_QUANTIZE, NORM_GATED_LINEAR
from eightfold.kernels.lora.op import LORA_EXPAND_GATED
from eightfold.kernels.rowwise.op import SILU_MUL, SILU_MUL_QUANTIZE, SiluProblem
from eightfold.layers.linear import Linear
from eightfold.layers.norm import AddNorm, NormedLinear


class MLPConfig(NamedTuple):
    width: int
    bias: bool = False


class GatedLinear(Linear):
    """Gate and up, with their SiLU-multiply. `down` is bound first, and sets the result's form."""

    down: Linear
    expand = LORA_EXPAND_GATED

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self._silu: dict[Bucket, Binding] = {}
        if self.lora:  # its product is added before the SiLU, so the expand holds that
            super().bind(plan, buckets)
            return
        fp8 = self.down.takes_fp8()
        offers = {
            b: self.bind_fusion(plan, GATED_LINEAR_QUANTIZE if fp8[b] else GATED_LINEAR, b) for b in buckets
        }
        apart = [bucket for bucket in buckets if not offers[bucket]]
        super().bind(plan, apart)
        self._bindings |= {bucket: [fused] for bucket, fused in offers.items() if fused}
        problem = SiluProblem(dtype=self.dtype, width=self.down.k)
        self._silu = {b: plan.bind(SILU_MUL_QUANTIZE if fp8[b] else SILU_MUL, problem) for b in apart}

    def bind_with_norm(self, plan: Plan, bucket: Bucket) -> Binding | None:
        if self.lora:
            return super().bind_with_norm(plan, bucket)
        return None if self.down.takes_fp8()[bucket] else self.bind_fusion(plan, NORM_GATED_LINEAR, bucket)

    def __call__(self, x: Tensor | Quantized, bucket: Bucket, adapters: Tensor | None = None) -> Any:
        out = super().__call__(x, bucket, adapters)
        return self._silu[bucket].run(out) if bucket in self._silu else out


class GatedMLP:
    def __init__(self, source: WeightSource, name: str, hidden: int, traits: MLPConfig) -> None:
        width, bias = traits
        own = source.group.share(width)
        first, down = Shard.of(width, hidden, rows=own), Shard.of(hidden, width, columns=own)
        self.first = GatedLinear.declare(source, {f"{name}.gate_proj": first, f"{name}.up_proj": first}, bias)
        self.down = self.first.down = Linear.declare(source, {f"{name}.down_proj": down}, bias)
        self.adaptable = [self.first, self.down]

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.down.bind(plan, buckets)
        self.first.bind(plan, buckets)

    def load(self) -> None:
        self.first.load()
        self.down.load()

    def __call__(self, x: Tensor | Quantized, bucket: Bucket, adapters: Tensor | None = None) -> Tensor:
        return self.down(self.first(x, bucket, adapters), bucket, adapters)


class NormedMLP:
    """A block's dense MLP, with the norm before it."""

    def __init__(self, norm: AddNorm, mlp: GatedMLP) -> None:
        self._first, self.down = NormedLinear(norm, mlp.first), mlp.down
        self.gated, self.adaptable = mlp, mlp.adaptable

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.down.bind(plan, buckets)
        self._first.bind(plan, buckets)

    def load(self) -> None:
        self._first.load()
        self.down.load()

    def __call__(
        self, x: Tensor, residual: Tensor, bucket: Bucket, adapters: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the MLP's result, and `x + residual`."""
        gated, residual = self._first(x, residual, bucket, adapters)
        return self.down(gated, bucket, adapters), residual
