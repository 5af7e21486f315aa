"""DeepSeek's multi-head latent attention (MLA), with `kv_b_proj` absorbed."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention.kv_cache import HeadsProblem, KVCache
from eightfold.kernels.attention.op import MLA_ATTENTION, AttentionProblem
from eightfold.kernels.attention.rope.op import Rotation
from eightfold.kernels.mla.op import MLA_CACHE, MLA_OUTPUT, MLA_QUERY, MLAProblem
from eightfold.layers.attention import Step, own_heads
from eightfold.layers.linear import Linear, QuantizingLinear
from eightfold.layers.lora import Adaptable
from eightfold.layers.mla_lora import MLALora

_EPS = 1e-6  # of the two latents' norms, whatever the config's rms_norm_eps


class MLAConfig(NamedTuple):
    query_rank: int | None  # None if the queries come straight from the hidden state
    latent: int
    qk_nope_head_dim: int
    out_size: int
    interleaved: bool
    scale: float  # of the softmax


class MLA:
    """As `Attention`. Ranks share out the heads, and each computes and caches all of the latents."""

    def __init__(
        self, source: WeightSource, name: str, hidden: int, shape: HeadsProblem, traits: MLAConfig
    ) -> None:
        shape, heads, share = own_heads(shape, source.group), shape.heads, source.group.share
        self._shape, self._traits = shape, traits
        rank, q_width, out_width = (
            traits.query_rank,
            heads * (traits.qk_nope_head_dim + shape.head_size),
            heads * traits.out_size,
        )
        queries = Shard.of(q_width, rank or hidden, share(q_width))
        shards = {f"{name}.q_a_proj": Shard.of(rank, hidden)} if rank else {f"{name}.q_proj": queries}
        shards[f"{name}.kv_a_proj_with_mqa"] = Shard.of(traits.latent + shape.head_size, hidden)
        self.first = Linear.declare(source, shards, False)
        self._expand = (
            QuantizingLinear.declare(source, {f"{name}.q_b_proj": queries}, False) if rank else None
        )
        self.out = QuantizingLinear.declare(
            source, {f"{name}.o_proj": Shard.of(hidden, out_width, columns=share(out_width))}, False
        )
        self._linears = [linear for linear in (self._expand, self.out) if linear]
        self.adaptable: list[Adaptable] = [self.first, *self._linears, self]
        self._lora: MLALora | None = None
        self._read_query_norm = source.tensor(f"{name}.q_a_layernorm.weight", rank) if rank else lambda: None
        self._read_latent_norm = source.tensor(f"{name}.kv_a_layernorm.weight", traits.latent)
        # Transposed, its scales would run along K, which no fast GEMM takes.
        absorbed_rows = heads * (traits.qk_nope_head_dim + traits.out_size)
        self._absorbed = f"{name}.kv_b_proj", Shard.of(absorbed_rows, traits.latent, share(absorbed_rows))
        self._read_absorbed = source.decoded(self._absorbed[0], *self._absorbed[1][:3])
        self._problem = MLAProblem(
            **asdict(shape),
            query_width=rank or len(queries.rows),
            query_norm=bool(rank),
            qk_nope_head_dim=traits.qk_nope_head_dim,
            out_size=traits.out_size,
            interleaved=traits.interleaved,
        )

    def adapt(self, slots: int, rank: int) -> MLALora:
        self._lora = MLALora(*self._absorbed, self._problem, slots, rank)
        return self._lora

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        if self._lora:
            self._lora.bind(plan)
        for linear in self._linears:
            linear.bind(plan, buckets)
        self._cache, self._query, self._output = (
            plan.bind(op, self._problem) for op in (MLA_CACHE, MLA_QUERY, MLA_OUTPUT)
        )
        self._attend = {
            decode_only: plan.bind(
                MLA_ATTENTION, AttentionProblem(**asdict(self._shape), decode_only=decode_only)
            )
            for decode_only in (True, False)
        }

    def load(self) -> None:
        for linear in self._linears:
            linear.load()
        self._norms = self._read_query_norm(), self._read_latent_norm()
        absorbed, plain = (
            self._read_absorbed().unflatten(0, (self._shape.heads, -1)),
            self._traits.qk_nope_head_dim,
        )
        self._for_keys = absorbed[:, :plain].transpose(1, 2).contiguous()
        self._for_values = absorbed[:, plain:].contiguous()

    def __call__(
        self, compressed: Tensor, step: Step, cos_sin: Tensor, cache: KVCache, out_bucket: Bucket
    ) -> Any:
        rotation = Rotation(cos_sin, self._traits.interleaved)
        q = self._cache.run(compressed, rotation, step.positions, step.slots, cache, *self._norms, _EPS)
        if self._expand:
            q = self._expand(q, step.bucket, step.adapters)
        turned, latent = self._query.run(q, self._for_keys, rotation, step.positions)
        if self._lora:
            latent = latent + self._lora.on_queries(q, step.adapters).view_as(latent)
        attended = self._attend[step.decode_only].run(turned, latent, cache, step.batch, self._traits.scale)
        out = self._output.run(attended, self._for_values)
        return out + self._lora.on_result(attended, step.adapters) if self._lora else out
