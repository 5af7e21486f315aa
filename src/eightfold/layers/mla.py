"""Multi-head latent attention (MLA).

The cache holds one latent and one rotary key for each token. `kv_b_proj` would expand the latent to keys and
values. It is absorbed instead: its key half goes on the queries, and its value half on attention's result.

With an indexer, attention is sparse: a query attends only to the tokens that were chosen for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import AttentionModules, WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Node, Stage
from eightfold.kernels.attention.kv_cache import AttentionShape, PagedBatch
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.attention.rope.op import Rotation
from eightfold.kernels.indexer.cache import IndexedCache, IndexedShape
from eightfold.kernels.mla.op import (
    MLA_ATTENTION,
    MLA_CACHE,
    MLA_OUTPUT,
    MLA_QUERY,
    SPARSE_MLA_ATTENTION,
    MLAProblem,
    SparseProblem,
)
from eightfold.layers.attention import declare_cache_scales, local_shape
from eightfold.layers.cache_kind import LATENT
from eightfold.layers.indexer import Indexer, IndexerConfig, IndexerNames
from eightfold.layers.linear import Linear
from eightfold.layers.lora import LoraTarget
from eightfold.layers.mla_lora import MLALora
from eightfold.layers.step import CacheSpec, LayerCache, Phase, Step, StepKind

_NORM_EPS = 1e-6  # of the two latents' norms, whatever the config's rms_norm_eps


class MLAConfig(NamedTuple):
    q_lora_rank: int | None  # None if the queries come straight from the hidden state
    kv_lora_rank: int  # the width of the cached latent
    qk_nope_head_dim: int  # the part of a query or key head that rope leaves alone
    v_head_dim: int
    interleaved: bool  # rope turns neighbouring pairs
    scale: float  # of the softmax
    indexer: IndexerConfig | None = None  # it needs a q_lora_rank

    @property
    def own_indexer(self) -> IndexerConfig | None:
        return None if self.indexer and self.indexer.shared else self.indexer


class MLANames(NamedTuple):
    """Its modules' names in a checkpoint."""

    q: str  # without a q_lora_rank; with one, the next three
    q_a: str
    q_a_norm: str
    q_b: str
    kv_a: str
    kv_a_norm: str
    kv_b: str
    o: str
    indexer: IndexerNames


class MLA:
    """Each rank has some of the heads, and computes and caches all of the latents.

    `shape` is the whole model's, and `layer` picks the KV cache.
    """

    def __init__(
        self,
        source: WeightSource,
        name: str,
        names: MLANames,
        layer: int,
        hidden: int,
        shape: AttentionShape,
        config: MLAConfig,
    ) -> None:
        self._layer = layer
        self._config = config
        self._shape = local_shape(shape, source.group)
        self.cache = CacheSpec(LATENT, self._shape, layer)
        share = source.group.share
        q_rank = config.q_lora_rank

        q_width = shape.heads * (config.qk_nope_head_dim + shape.head_size)
        q = Shard.of(q_width, q_rank or hidden, rows=share(q_width))
        qkv = {f"{name}.{names.q_a}": Shard.of(q_rank, hidden)} if q_rank else {f"{name}.{names.q}": q}
        qkv[f"{name}.{names.kv_a}"] = Shard.of(config.kv_lora_rank + shape.head_size, hidden)
        self.qkv_proj = Linear.declare(source, qkv, bias=False)
        self.side_projections: dict[str, Linear] = {}
        self._q_b_proj = Linear.declare(source, {f"{name}.{names.q_b}": q}, bias=False) if q_rank else None
        v_width = shape.heads * config.v_head_dim
        o = Shard.of(hidden, v_width, columns=share(v_width))
        self.o_proj = Linear.declare(source, {f"{name}.{names.o}": o}, bias=False)
        self._linears = [linear for linear in (self.qkv_proj, self._q_b_proj, self.o_proj) if linear]

        self._indexer = None
        if indexer := config.own_indexer:
            assert q_rank is not None
            self._indexer = Indexer(
                source, name, names.indexer, layer, hidden, q_rank, shape.head_size, indexer
            )
            self.side_projections = self._indexer.side_projections
            self._linears += self._indexer.linears
            indexed = IndexedShape(**vars(self._shape), index_size=indexer.head_size)
            self.cache = CacheSpec(LATENT, indexed, layer)

        def declare_norm(norm: str, width: int) -> Callable[[], Tensor]:
            return source.tensor(f"{name}.{norm}.weight", width, role="norm")

        self._read_q_norm = declare_norm(names.q_a_norm, q_rank) if q_rank else None
        self._read_kv_norm = declare_norm(names.kv_a_norm, config.kv_lora_rank)
        # It is held dequantized, since no fast GEMM takes its scales once it is transposed for the queries.
        kv_b_rows = shape.heads * (config.qk_nope_head_dim + config.v_head_dim)
        self._kv_b_name = f"{name}.{names.kv_b}"
        self._kv_b = Shard.of(kv_b_rows, config.kv_lora_rank, rows=share(kv_b_rows))
        self._read_kv_b = source.dequantized(self._kv_b_name, kv_b_rows, config.kv_lora_rank, self._kv_b.rows)

        self._problem = MLAProblem(
            **vars(self._shape),
            query_width=q_rank or len(q.rows),
            query_norm=bool(q_rank),
            qk_nope_head_dim=config.qk_nope_head_dim,
            out_size=config.v_head_dim,
            interleaved=config.interleaved,
        )
        modules = AttentionModules(name, k=names.kv_b, v=names.kv_b, latent_norm=names.kv_a_norm)
        self.cache_scales = declare_cache_scales(source, modules, shape)
        self.lora_targets: list[LoraTarget] = [*self._linears, self]
        self._lora: MLALora | None = None

    def add_lora(self, slots: int, rank: int) -> MLALora:
        """For adapters on `kv_b_proj`."""
        self._lora = MLALora(self._kv_b_name, self._kv_b, self._problem, slots, rank)
        return self._lora

    def load(self) -> None:
        for linear in self._linears:
            linear.load()
        if self._indexer:
            self._indexer.load()
        self._q_norm = self._read_q_norm() if self._read_q_norm else None
        self._kv_norm = self._read_kv_norm()
        by_head = self._read_kv_b().unflatten(0, (self._shape.heads, -1))
        key_rows = self._config.qk_nope_head_dim
        self._key_weight = by_head[:, :key_rows].transpose(1, 2).contiguous()
        self._value_weight = by_head[:, key_rows:].contiguous()

    def nodes(self, kind: StepKind) -> list[Node]:
        """From "qkv" to "attended". The block puts the outer projections around them."""
        first_query = "q compressed" if self._q_b_proj else "q"
        return [
            Stage(MLA_CACHE, self._problem, ("qkv", "step"), (first_query,), self._cache_arguments),
            *(self._indexer.nodes(kind.bucket, first_query, "chosen") if self._indexer else []),
            *(self._q_b_proj.nodes(kind.bucket, first_query, "q") if self._q_b_proj else []),
            Stage(MLA_QUERY, self._problem, ("q", "step"), ("q rope", "q latent"), self._query_arguments),
            *(self._lora.on_queries("q", "q latent") if self._lora else []),
            self._attention(kind),
            Stage(MLA_OUTPUT, self._problem, ("latents",), ("attended",), lambda x: (x, self._value_weight)),
            *(self._lora.on_result("latents", "attended") if self._lora else []),
        ]

    def cache_nodes(self, bucket: Bucket) -> list[Node]:
        """From "normed", only as far as the writes to the cache."""
        nodes = self.qkv_proj.nodes(bucket, "normed", "qkv")
        nodes.append(Stage(MLA_CACHE, self._problem, ("qkv", "step"), ("q",), self._cache_arguments))
        if self._indexer:
            nodes += self.side_projections["index key"].nodes(bucket, "normed", "index key")
            nodes += self._indexer.cache_nodes(bucket, "q")
        return nodes

    def _attention(self, kind: StepKind) -> Stage:
        inputs = "q rope", "q latent", "step"
        indexer = self._config.indexer
        if indexer is None:
            dense = AttentionProblem(**vars(self._shape), decode_only=kind.phase is not Phase.MIXED)
            return Stage(MLA_ATTENTION, dense, inputs, ("latents",), self._attention_arguments)
        # "chosen" may come from an earlier layer. It names cache slots, which are the same in every layer.
        sparse = SparseProblem(**vars(self._shape), top_k=indexer.top_k)
        return Stage(
            SPARSE_MLA_ATTENTION, sparse, (*inputs, "chosen"), ("latents",), self._attention_arguments
        )

    def _latent_cache(self, step: Step) -> LayerCache:
        cache = step.caches[self._layer]
        return cache.mla if isinstance(cache, IndexedCache) else cache

    def _rotation(self, step: Step) -> Rotation:
        assert step.cos_sin is not None
        return Rotation(step.cos_sin, self._config.interleaved)

    def _cache_arguments(self, qkv: Tensor, step: Step) -> tuple[Any, ...]:
        cache = self._latent_cache(step)
        norms = self._q_norm, self._kv_norm, _NORM_EPS
        return qkv, self._rotation(step), step.positions, step.slots[LATENT], cache, *norms

    def _query_arguments(self, q: Tensor, step: Step) -> tuple[Any, ...]:
        return q, self._key_weight, self._rotation(step), step.positions

    def _attention_arguments(
        self, q_rope: Tensor, q_latent: Tensor, step: Step, chosen: PagedBatch | None = None
    ) -> tuple[Any, ...]:
        batch = step.batches[LATENT] if chosen is None else chosen
        return q_rope, q_latent, self._latent_cache(step), batch, self._config.scale
