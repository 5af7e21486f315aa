"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention import ATTENTION, ATTENTION_QUANTIZE, AttentionProblem
from eightfold.kernels.attention.with_rope import ROPE_ATTENTION, RopeAttentionProblem
from eightfold.kernels.paged import HeadsProblem, KVCache, PagedBatch
from eightfold.kernels.rope import ROPE_CACHE, QKNorm, RopeProblem, Rotation, Temperature
from eightfold.layers.linear import Linear


class Step(NamedTuple):
    """What layers know of one engine step. Whatever varies between replays of a graph is in a tensor."""

    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int32 [tokens]: where each token's key and value go; -1 for padding
    batch: PagedBatch
    decode_only: bool
    bucket: Bucket
    adapters: Tensor | None = None  # int32 [tokens]: each row's adapter slot, or -1; None without LoRA


class AttentionTraits(NamedTuple):
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["learned", "weightless"] | None = None
    rope: Literal["halves", "interleaved", "none"] = "halves"
    temperature: Temperature | None = None
    chunk: int | None = None


class Attention:
    """It starts from the result of `first`, which the block runs together with the norm before it."""

    def __init__(
        self,
        source: WeightSource,
        name: str,
        hidden: int,
        shape: HeadsProblem,
        traits: AttentionTraits,
        eps: float,
    ) -> None:
        self._shape, self._traits, self._eps = shape, traits, eps
        size = shape.head_size
        q_width, kv_width = shape.heads * size, shape.kv_heads * size
        widths = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.first = Linear.declare(source, widths, hidden, traits.qkv_bias)
        self._out = Linear.declare(source, {f"{name}.o_proj": hidden}, q_width, traits.out_bias)
        self.linears = [self.first, self._out]
        self._norm: QKNorm | None = None
        if traits.qk_norm == "learned":
            self._read_norms = [source.tensor(f"{name}.{part}_norm.weight", size) for part in "qk"]
        else:
            self._read_norms = [lambda: torch.ones(size, dtype=source.dtype, device=source.device.torch)] * 2

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self._out.bind(plan, buckets)
        shape, traits = asdict(self._shape), self._traits
        rope = RopeProblem(
            **shape, qk_norm=bool(traits.qk_norm), rope=traits.rope, temperature=bool(traits.temperature)
        )
        self._rope = plan.bind(ROPE_CACHE, rope)
        self._decode = {
            bucket: plan.bind_fusion(
                ROPE_ATTENTION, RopeAttentionProblem(**asdict(rope), chunk=traits.chunk, quantizes=fp8)
            )
            for bucket, fp8 in self._out.takes_fp8().items()
        }
        self._attend = {
            decode_only: self._out.bind_producer(
                plan,
                ATTENTION,
                ATTENTION_QUANTIZE,
                AttentionProblem(**shape, decode_only=decode_only, chunk=traits.chunk),
            )
            for decode_only in ((False,) if all(self._decode.values()) else (True, False))
        }

    def load(self) -> None:
        self._out.load()
        if self._traits.qk_norm:
            q_weight, k_weight = (read() for read in self._read_norms)
            self._norm = QKNorm(q_weight, k_weight, self._eps)

    def __call__(self, qkv: Tensor, step: Step, cos_sin: Tensor, cache: KVCache) -> Tensor:
        return self._out(self._attended(qkv, step, cos_sin, cache), step.bucket, step.adapters)

    def _attended(self, qkv: Tensor, step: Step, cos_sin: Tensor, cache: KVCache) -> Any:
        traits, scale = self._traits, self._shape.head_size**-0.5
        rotation = None if traits.rope == "none" else Rotation(cos_sin, traits.rope == "interleaved")
        if step.decode_only and (fused := self._decode[step.bucket]):
            rest = traits.temperature, traits.chunk, self._out.takes_fp8()[step.bucket]
            return fused.run(qkv, rotation, self._norm, cache, step.batch, scale, *rest)
        q = self._rope.run(qkv, rotation, step.positions, step.slots, cache, self._norm, traits.temperature)
        return self._attend[step.decode_only][step.bucket].run(q, cache, step.batch, scale, traits.chunk)
