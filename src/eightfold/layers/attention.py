"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention.kv_cache import HeadsProblem, KVCache, PagedBatch
from eightfold.kernels.attention.op import ATTENTION, ATTENTION_QUANTIZE, AttentionProblem
from eightfold.kernels.attention.rope.op import ROPE_CACHE, QKNorm, RopeProblem, Rotation, Temperature
from eightfold.kernels.attention.with_rope import ROPE_ATTENTION, RopeAttentionProblem
from eightfold.layers.linear import Linear
from eightfold.layers.sequence_parallel import SequenceParallel
from eightfold.parallel import Group


class Step(NamedTuple):
    """What layers know of one engine step. Whatever varies between replays of a graph is in a tensor."""

    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int32 [tokens]: where each token's key and value go; -1 for padding
    batch: PagedBatch
    decode_only: bool
    bucket: Bucket
    adapters: Tensor | None = None  # int32 [tokens]: each row's adapter slot, or -1; None without LoRA
    pieces: SequenceParallel | None = None  # with sequence parallelism


class AttentionConfig(NamedTuple):
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["learned", "weightless"] | None = None
    rope: Literal["halves", "interleaved", "none"] = "halves"
    temperature: Temperature | None = None
    chunk: int | None = None


def own_kv_heads(shape: HeadsProblem, group: Group) -> range:
    """With more ranks than KV heads, neighbouring ranks have copies of one."""
    first = group.share(shape.kv_heads).start
    return range(first, first + max(shape.kv_heads // group.size, 1))


def own_heads(shape: HeadsProblem, group: Group) -> HeadsProblem:
    return replace(shape, heads=shape.heads // group.size, kv_heads=len(own_kv_heads(shape, group)))


class Attention:
    """What lies between `first` and `out`, which the block runs. `shape` is the whole model's."""

    def __init__(
        self,
        source: WeightSource,
        name: str,
        hidden: int,
        shape: HeadsProblem,
        traits: AttentionConfig,
        eps: float,
    ) -> None:
        self._shape, self._traits, self._eps = own_heads(shape, source.group), traits, eps
        size, kv_heads = shape.head_size, own_kv_heads(shape, source.group)
        q = Shard.of(shape.heads * size, hidden, source.group.share(shape.heads * size))
        kv = Shard.of(shape.kv_heads * size, hidden, range(kv_heads.start * size, kv_heads.stop * size))
        shards = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.first = Linear.declare(source, shards, traits.qkv_bias)
        self.out = Linear.declare(
            source, {f"{name}.o_proj": Shard.of(hidden, q.n, columns=q.rows)}, traits.out_bias
        )
        self.adaptable = [self.first, self.out]
        self._norm: QKNorm | None = None
        if traits.qk_norm == "learned":
            self._read_norms = [source.tensor(f"{name}.{part}_norm.weight", size) for part in "qk"]
        else:
            self._read_norms = [lambda: torch.ones(size, dtype=source.dtype, device=source.device.torch)] * 2

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.out.bind(plan, buckets)
        shape, traits = asdict(self._shape), self._traits
        rope = RopeProblem(
            **shape, qk_norm=bool(traits.qk_norm), rope=traits.rope, temperature=bool(traits.temperature)
        )
        self._rope = plan.bind(ROPE_CACHE, rope)
        self._decode = {
            bucket: plan.bind_fusion(
                ROPE_ATTENTION, RopeAttentionProblem(**asdict(rope), chunk=traits.chunk, quantizes=fp8)
            )
            for bucket, fp8 in self.out.takes_fp8().items()
        }
        self._attend = {
            decode_only: self.out.bind_producer(
                plan,
                ATTENTION,
                ATTENTION_QUANTIZE,
                AttentionProblem(**shape, decode_only=decode_only, chunk=traits.chunk),
            )
            for decode_only in ((False,) if all(self._decode.values()) else (True, False))
        }

    def load(self) -> None:
        self.out.load()
        if self._traits.qk_norm:
            q_weight, k_weight = (read() for read in self._read_norms)
            self._norm = QKNorm(q_weight, k_weight, self._eps)

    def __call__(self, qkv: Tensor, step: Step, cos_sin: Tensor, cache: KVCache, out_bucket: Bucket) -> Any:
        """The result has the form that `out` takes in `out_bucket`."""
        traits, scale = self._traits, self._shape.head_size**-0.5
        rotation = None if traits.rope == "none" else Rotation(cos_sin, traits.rope == "interleaved")
        if step.decode_only and (fused := self._decode[out_bucket]):
            rest = traits.temperature, traits.chunk, self.out.takes_fp8()[out_bucket]
            return fused.run(qkv, rotation, self._norm, cache, step.batch, scale, *rest)
        q = self._rope.run(qkv, rotation, step.positions, step.slots, cache, self._norm, traits.temperature)
        return self._attend[step.decode_only][out_bucket].run(q, cache, step.batch, scale, traits.chunk)
