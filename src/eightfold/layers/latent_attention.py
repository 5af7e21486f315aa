"""DeepSeek's multi-head latent attention (MLA), with `kv_b_proj` absorbed."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention import LATENT_ATTENTION, AttentionProblem
from eightfold.kernels.latent import LATENT_CACHE, LATENT_OUTPUT, LATENT_QUERY, LatentProblem
from eightfold.kernels.paged import HeadsProblem, KVCache
from eightfold.kernels.rope import Rotation
from eightfold.layers.attention import Step
from eightfold.layers.linear import Linear, QuantizingLinear

_EPS = 1e-6  # of the two latents' norms, whatever the config's rms_norm_eps


class LatentTraits(NamedTuple):
    query_rank: int | None  # None if the queries come straight from the hidden state
    latent: int
    plain_size: int
    out_size: int
    interleaved: bool
    scale: float  # of the softmax


class LatentAttention:
    def __init__(
        self, source: WeightSource, name: str, hidden: int, shape: HeadsProblem, traits: LatentTraits
    ) -> None:
        self._shape, self._traits = shape, traits
        rank, q_width = traits.query_rank, shape.heads * (traits.plain_size + shape.head_size)
        query = {f"{name}.q_a_proj": rank} if rank else {f"{name}.q_proj": q_width}
        widths = query | {f"{name}.kv_a_proj_with_mqa": traits.latent + shape.head_size}
        self.first = Linear.declare(source, widths, hidden, False)
        self._expand = (
            QuantizingLinear.declare(source, {f"{name}.q_b_proj": q_width}, rank, False) if rank else None
        )
        self._out = QuantizingLinear.declare(
            source, {f"{name}.o_proj": hidden}, shape.heads * traits.out_size, False
        )
        self._linears = [linear for linear in (self._expand, self._out) if linear]
        self.linears = [self.first, *self._linears]
        self._read_query_norm = source.tensor(f"{name}.q_a_layernorm.weight", rank) if rank else lambda: None
        self._read_latent_norm = source.tensor(f"{name}.kv_a_layernorm.weight", traits.latent)
        # Transposed, its scales would run along K, which no fast GEMM takes.
        absorbed_rows = shape.heads * (traits.plain_size + traits.out_size)
        self._read_absorbed = source.decoded(f"{name}.kv_b_proj", absorbed_rows, traits.latent)
        self._problem = LatentProblem(
            **asdict(shape),
            query_width=rank or q_width,
            query_norm=bool(rank),
            plain_size=traits.plain_size,
            out_size=traits.out_size,
            interleaved=traits.interleaved,
        )

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        for linear in self._linears:
            linear.bind(plan, buckets)
        self._cache, self._query, self._output = (
            plan.bind(op, self._problem) for op in (LATENT_CACHE, LATENT_QUERY, LATENT_OUTPUT)
        )
        self._attend = {
            decode_only: plan.bind(
                LATENT_ATTENTION, AttentionProblem(**asdict(self._shape), decode_only=decode_only)
            )
            for decode_only in (True, False)
        }

    def load(self) -> None:
        for linear in self._linears:
            linear.load()
        self._norms = self._read_query_norm(), self._read_latent_norm()
        absorbed, plain = self._read_absorbed().unflatten(0, (self._shape.heads, -1)), self._traits.plain_size
        self._for_keys = absorbed[:, :plain].transpose(1, 2).contiguous()
        self._for_values = absorbed[:, plain:].contiguous()

    def __call__(self, compressed: Tensor, step: Step, cos_sin: Tensor, cache: KVCache) -> Tensor:
        rotation = Rotation(cos_sin, self._traits.interleaved)
        q = self._cache.run(compressed, rotation, step.positions, step.slots, cache, *self._norms, _EPS)
        if self._expand:
            q = self._expand(q, step.bucket, step.adapters)
        queries = self._query.run(q, self._for_keys, rotation, step.positions)
        attended = self._attend[step.decode_only].run(*queries, cache, step.batch, self._traits.scale)
        return self._out(self._output.run(attended, self._for_values), step.bucket, step.adapters)
