"""The indexer of sparse attention: a small attention whose scores choose the tokens that MLA attends to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket
from eightfold.dispatch.chain import Node, Stage
from eightfold.kernels.attention.rope.op import Rotation
from eightfold.kernels.indexer.cache import IndexedCache
from eightfold.kernels.indexer.op import INDEX_CACHE, INDEX_TOP_K, IndexProblem, LayerNorm
from eightfold.layers.cache_kind import LATENT
from eightfold.layers.linear import Linear
from eightfold.layers.step import Step

_NORM_EPS = 1e-6  # whatever the config's rms_norm_eps


class IndexerConfig(NamedTuple):
    heads: int
    head_size: int
    top_k: int
    interleaved: bool  # rope turns neighbouring pairs
    shared: bool  # the layer has no indexer of its own, and reuses the last choice


class IndexerNames(NamedTuple):
    """Its modules' names in a checkpoint, relative to the attention module."""

    q: str
    k: str
    k_norm: str
    head_weights: str


class Indexer:
    """Every rank has all of it, so all make the same choice without a collective. `layer` picks the cache."""

    def __init__(
        self,
        source: WeightSource,
        name: str,
        names: IndexerNames,
        layer: int,
        hidden: int,
        q_rank: int,
        rotary_size: int,
        config: IndexerConfig,
    ) -> None:
        self._layer = layer
        size = config.head_size
        self._problem = IndexProblem(
            dtype=source.dtype,
            heads=config.heads,
            head_size=size,
            rotary_size=rotary_size,
            interleaved=config.interleaved,
            top_k=config.top_k,
        )
        q = Shard.of(config.heads * size, q_rank)
        self._q_proj = Linear.declare(source, {f"{name}.{names.q}": q}, bias=False)
        k_proj = Linear.declare(source, {f"{name}.{names.k}": Shard.of(size, hidden)}, bias=False)
        # The makers store it in 16 bits, though their configs do not say so under this name.
        weights_proj = Linear.declare_dequantized(
            source, f"{name}.{names.head_weights}", config.heads, hidden
        )
        self.side_projections = {"index key": k_proj, "index weights": weights_proj}
        self.linears = [self._q_proj, k_proj, weights_proj]  # the MLA layer loads them with its own
        norm = f"{name}.{names.k_norm}"
        self._read_norm_weight = source.tensor(f"{norm}.weight", size, role="norm", dtype=torch.float32)
        self._read_norm_bias = source.tensor(f"{norm}.bias", size, dtype=torch.float32)

    def load(self) -> None:
        self._norm = LayerNorm(self._read_norm_weight(), self._read_norm_bias(), _NORM_EPS)

    def nodes(self, bucket: Bucket, q_latent: str, result: str) -> list[Node]:
        """From the value named `q_latent`, and its side projections' results, to the chosen tokens."""
        inputs = "index q", "index weights", "step"
        top_k = Stage(INDEX_TOP_K, self._problem, inputs, (result,), self._top_k_arguments)
        return [*self.cache_nodes(bucket, q_latent), top_k]

    def cache_nodes(self, bucket: Bucket, q_latent: str) -> list[Node]:
        """Those of its nodes that end with the write to the cache. They read "index key"."""
        inputs = "index q", "index key", "step"
        return [
            *self._q_proj.nodes(bucket, q_latent, "index q"),
            Stage(INDEX_CACHE, self._problem, inputs, ("index q",), self._cache_arguments),
        ]

    def _keys(self, step: Step) -> Tensor:
        cache = step.caches[self._layer]
        assert isinstance(cache, IndexedCache)
        return cache.index_keys

    def _cache_arguments(self, q: Tensor, key: Tensor, step: Step) -> tuple[Any, ...]:
        assert step.cos_sin is not None
        rotation = Rotation(step.cos_sin, self._problem.interleaved)
        return q, key, self._norm, rotation, step.positions, step.slots[LATENT], self._keys(step)

    def _top_k_arguments(self, q: Tensor, weights: Tensor, step: Step) -> tuple[Any, ...]:
        assert step.cos_sin is not None
        context = len(step.cos_sin)  # rope's table has a row for each position that a sequence may reach
        return q, weights, self._keys(step), step.batches[LATENT], self._problem.top_k, context
