"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention import ATTENTION, AttentionProblem
from eightfold.kernels.fp8 import Quantized
from eightfold.kernels.paged import HeadsProblem, KVCache, PagedBatch
from eightfold.kernels.rope import ROPE_CACHE, QKNorm, RopeProblem
from eightfold.layers.linear import Linear, QuantizingLinear


class Step(NamedTuple):
    """What layers know of one engine step. Whatever varies between replays of a graph is in a tensor."""

    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int32 [tokens]: where each token's key and value go; -1 for padding
    batch: PagedBatch
    decode_only: bool
    bucket: int


class Attention:
    def __init__(
        self,
        source: WeightSource,
        name: str,
        hidden: int,
        shape: HeadsProblem,
        *,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm_eps: float | None,
    ) -> None:
        self._shape, self._eps = shape, qk_norm_eps
        q_width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        widths = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear.declare(source, widths, hidden, qkv_bias)
        self.out = QuantizingLinear.declare(source, {f"{name}.o_proj": hidden}, q_width, out_bias)
        self._norm: QKNorm | None = None
        if qk_norm_eps is not None:
            self._read_q_norm = source.tensor(f"{name}.q_norm.weight", shape.head_size)
            self._read_k_norm = source.tensor(f"{name}.k_norm.weight", shape.head_size)

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.qkv.bind(plan, buckets)
        self.out.bind(plan, buckets)
        shape = asdict(self._shape)
        self._rope = plan.bind(ROPE_CACHE, RopeProblem(**shape, qk_norm=self._eps is not None))
        self._attend = {
            decode_only: plan.bind(ATTENTION, AttentionProblem(**shape, decode_only=decode_only))
            for decode_only in (True, False)
        }

    def load(self) -> None:
        self.qkv.load()
        self.out.load()
        if self._eps is not None:
            self._norm = QKNorm(self._read_q_norm(), self._read_k_norm(), self._eps)

    def __call__(self, x: Tensor | Quantized, step: Step, cos_sin: Tensor, cache: KVCache) -> Tensor:
        q = self._rope.run(self.qkv(x, step.bucket), cos_sin, step.positions, step.slots, cache, self._norm)
        attended = self._attend[step.decode_only].run(q, cache, step.batch, self._shape.head_size**-0.5)
        return self.out(attended, step.bucket)
