"""The decoder that every family shares."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Bucket, Plan
from eightfold.kernels.linear import BUCKETS, bucket_index
from eightfold.kernels.paged import HeadsProblem, KVCache
from eightfold.layers.attention import Attention, Step
from eightfold.layers.embedding import Vocabulary
from eightfold.layers.mlp import GatedMLP
from eightfold.layers.norm import AddNorm
from eightfold.models.config import ModelConfig


class Block:
    def __init__(self, config: ModelConfig, source: WeightSource, name: str) -> None:
        hidden, eps, traits = config.hidden, config.norm_eps, config.traits
        self.attention_norm = AddNorm(source, f"{name}.input_layernorm", hidden, eps)
        self.attention = Attention(
            source,
            f"{name}.self_attn",
            hidden,
            HeadsProblem(
                dtype=source.dtype, heads=config.heads, kv_heads=config.kv_heads, head_size=config.head_size
            ),
            qkv_bias=traits.qkv_bias,
            out_bias=traits.out_bias,
            qk_norm_eps=eps if traits.qk_norm else None,
        )
        self.mlp_norm = AddNorm(source, f"{name}.post_attention_layernorm", hidden, eps)
        self.mlp = GatedMLP(source, f"{name}.mlp", hidden, config.mlp_width, traits.mlp_bias)

    def bind(self, plan: Plan, buckets: Sequence[Bucket]) -> None:
        # Linear layers first: their kernels decide whether the norms before them quantize.
        self.attention.bind(plan, buckets)
        self.mlp.bind(plan, buckets)
        self.attention_norm.bind(plan, self.attention.qkv)
        self.mlp_norm.bind(plan, self.mlp.gate_up)

    def load(self) -> None:
        for layer in (self.attention_norm, self.attention, self.mlp_norm, self.mlp):
            layer.load()

    def __call__(
        self, x: Tensor, residual: Tensor, step: Step, cos_sin: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        """The hidden state travels as `x + residual`, so that each add runs inside the next norm."""
        normed, residual = self.attention_norm(x, residual, step.bucket)
        normed, residual = self.mlp_norm(self.attention(normed, step, cos_sin, cache), residual, step.bucket)
        return self.mlp(normed, step.bucket), residual


class Decoder:
    """Building one declares its weights and checks them against the source; it reads none."""

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        self.config, self.dtype, self.device = config, source.dtype, source.device
        self.vocabulary = Vocabulary(
            source, "model.embed_tokens", config.vocabulary, config.hidden, config.tied
        )
        self.blocks = [Block(config, source, f"model.layers.{index}") for index in range(config.layers)]
        self.norm = AddNorm(source, "model.norm", config.hidden, config.norm_eps)
        source.finish()
        self.size = source.size

    def bind(self, plan: Plan, most_tokens: int, most_logit_rows: int) -> None:
        for block in self.blocks:
            block.bind(plan, BUCKETS[: bucket_index(most_tokens) + 1])
        self.norm.bind(plan)
        self.vocabulary.bind(plan, BUCKETS[: bucket_index(most_logit_rows) + 1])

    def load(self, context: int, advance: Callable[[int], None]) -> None:
        """Reads the weights a layer at a time, calling `advance(1)` after each and once for the rest."""
        self.vocabulary.load()
        self.norm.load()
        self._cos_sin = self.config.rope.table(context).to(self.device.torch)
        advance(1)
        for block in self.blocks:
            block.load()
            advance(1)

    def __call__(self, token_ids: Tensor, step: Step, caches: Sequence[KVCache]) -> Tensor:
        """The normed hidden state of every row, [tokens, hidden]."""
        x = self.vocabulary.embed(token_ids)
        residual = torch.zeros_like(x)
        for block, cache in zip(self.blocks, caches, strict=True):
            x, residual = block(x, residual, step, self._cos_sin, cache)
        hidden, _ = self.norm(x, residual)
        assert isinstance(hidden, Tensor)
        return hidden
