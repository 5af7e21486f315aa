"""A decoder's block: attention and an MLP, each after its norm.

With several ranks, the first GEMM of each has some of the weight's rows and the second has those columns. So
each ends with a part of its result, and the parts must be summed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.attention.kv_cache import HeadsProblem, KVCache
from eightfold.kernels.moe.op import COMBINE, CombineProblem
from eightfold.layers.attention import Attention, Step, own_kv_heads
from eightfold.layers.combine import CombinedLinear
from eightfold.layers.mla import MLA, MLAConfig
from eightfold.layers.mlp import GatedMLP, NormedMLP
from eightfold.layers.moe import MoE, MoEConfig
from eightfold.layers.norm import AddNorm, NormedLinear, NormFor
from eightfold.models.config import ModelConfig
from eightfold.models.families import FAMILIES, LayerConfig


class Block:
    """On one rank. After a mixture, `incoming` describes the experts' rows, which arrive as `x`."""

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        name: str,
        traits: LayerConfig,
        shape: HeadsProblem,
        incoming: CombineProblem | None,
        whole_experts: bool,
    ) -> None:
        """`shape` is the whole model's."""
        hidden, eps, self._group = config.hidden, config.norm_eps, source.group
        attention, mlp = f"{name}.self_attn", f"{name}.{FAMILIES[config.family].mlp_name}"
        self._attention_norm = AddNorm(source, f"{name}.input_layernorm", hidden, eps)
        self.attention = (
            MLA(source, attention, hidden, shape, traits.attention)
            if isinstance(traits.attention, MLAConfig)
            else Attention(source, attention, hidden, shape, traits.attention, config.qk_norm_eps)
        )
        self.projection = (
            CombinedLinear(incoming, self._attention_norm, self.attention.first)
            if incoming
            else NormedLinear(self._attention_norm, self.attention.first)
        )
        self._mlp_norm = AddNorm(source, f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = (
            MoE(source, mlp, hidden, traits.mlp, self._mlp_norm, whole_experts)
            if isinstance(traits.mlp, MoEConfig)
            else NormedMLP(self._mlp_norm, GatedMLP(source, mlp, hidden, traits.mlp))
        )
        self.cache_scales = None
        if shape.fp8_cache:
            scales = source.cache_scales(attention, shape.kv_heads, latent=bool(shape.latent))
            self.cache_scales = None if scales is None else scales[:, own_kv_heads(shape, source.group)]

    @property
    def outgoing(self) -> CombineProblem | None:
        """The next block's `incoming`."""
        return self.mlp.result if isinstance(self.mlp, MoE) else None

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        for layer in (self.projection, self.attention, self.mlp):
            layer.bind(plan, buckets)

    def load(self) -> None:
        for layer in (self.projection, self.attention, self.mlp):
            layer.load()

    def __call__(
        self, x: Any, residual: Tensor, step: Step, cos_sin: Tensor, cache: KVCache
    ) -> tuple[Any, Tensor]:
        """The hidden state travels as `x + residual`, so that each add runs inside the next norm."""
        x, residual = self._attend(x, residual, step, cos_sin, cache)
        return self.mlp(x, residual, step.bucket, step.adapters)

    def _attend(
        self, x: Any, residual: Tensor, step: Step, cos_sin: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        projected, residual = self.projection(x, residual, step.bucket, step.adapters)
        attended = self.attention(projected, step, cos_sin, cache, step.bucket)
        return self.attention.out(attended, step.bucket, step.adapters), residual


class SplitBlock(Block):
    """Every rank has every token, and all of each sum."""

    @property
    def outgoing(self) -> None:
        """A token's experts are summed before they travel."""

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        super().bind(plan, buckets)
        self._bind_combine(plan)

    def _bind_combine(self, plan: Plan) -> None:
        self._combine = plan.bind(COMBINE, self.mlp.result) if isinstance(self.mlp, MoE) else None

    def __call__(
        self, x: Tensor, residual: Tensor, step: Step, cos_sin: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        part, residual = self._attend(x, residual, step, cos_sin, cache)
        part, residual = self._mlp_part(self._group.all_reduce(part), residual, step)
        return self._group.all_reduce(part), residual

    def _mlp_part(self, x: Tensor, residual: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        part: Any
        part, residual = self.mlp(x, residual, step.bucket, step.adapters)
        return self._combine.run(*part) if self._combine else part, residual


class SequenceBlock(SplitBlock):
    """`x` and `residual` are a rank's own rows. A gather parts each norm from its GEMM, so none fuse."""

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        self.attention.first.bind(plan, buckets)
        self.attention.bind(plan, buckets)
        self._before_attention = NormFor(plan, self._attention_norm, self.attention.first)
        if isinstance(self.mlp, MoE):
            self.mlp.bind(plan, buckets)
        else:
            self.mlp.gated.bind(plan, buckets)
            self._before_mlp = NormFor(plan, self._mlp_norm, self.mlp.gated.first)
        self._bind_combine(plan)

    def __call__(
        self, x: Tensor, residual: Tensor, step: Step, cos_sin: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        pieces, attention = step.pieces, self.attention
        assert pieces is not None
        normed, residual = self._before_attention(x, residual, pieces.bucket)
        attended = attention(pieces.gather_into(attention.first, normed), step, cos_sin, cache, pieces.bucket)
        x = pieces.scatter_from(attention.out, attended)
        if isinstance(self.mlp, NormedMLP):
            normed, residual = self._before_mlp(x, residual, pieces.bucket)
            return pieces.around(self.mlp.gated, normed), residual
        # A mixture takes all tokens at once: an expert has so few that its weights set the pace.
        residual = x + residual
        whole = pieces.gather(residual)
        return pieces.scatter(self._mlp_part(whole, torch.zeros_like(whole), step)[0]), residual
