"""A model's shape, and the sizes that follow from it. `hf_config.py` reads it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.kernels.attention.kv_cache import AttentionShape
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.delta_net import DeltaNetConfig
from eightfold.layers.mla import MLAConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.moe import MoEConfig
from eightfold.layers.per_layer_embedding import PerLayerConfig
from eightfold.layers.step import Step
from eightfold.models.rope import Rope


class LayerConfig(NamedTuple):
    mixer: AttentionConfig | MLAConfig | DeltaNetConfig
    ffn: MLPConfig | MoEConfig

    def with_window(self, window: int | None) -> "LayerConfig":
        if not isinstance(self.mixer, AttentionConfig):
            return self
        return self._replace(mixer=self.mixer._replace(window=window))


class EmbeddingConfig(NamedTuple):
    """Of the token embedding and the LM head."""

    scale: float = 1  # multiplies the embedding's rows
    logit_cap: float | None = None
    per_layer: PerLayerConfig | None = None


class RopeTables(NamedTuple):
    cos_sin: Tensor
    sliding_cos_sin: Tensor | None

    def added_to(self, step: Step) -> Step:
        return step._replace(cos_sin=self.cos_sin, sliding_cos_sin=self.sliding_cos_sin)


@dataclass(frozen=True)
class ModelConfig:
    family: str
    layers: tuple[LayerConfig, ...]
    hidden: int
    heads: int
    kv_heads: int  # a layer may have its own count and size; see `heads_of`
    head_size: int  # with MLA, of the rotary part alone
    latent: int  # the width of MLA's cached latent; 0 without MLA
    vocabulary: int
    causal: bool  # a decoder must be, and a draft head need not
    tied: bool
    embedding: EmbeddingConfig
    norm_eps: float
    zero_centered_norms: bool  # the residual stream's norms multiply by 1 + weight
    qk_norm_eps: float
    rope: Rope
    sliding_rope: Rope | None  # for the layers that ask for it
    unplaced_window: int | None  # a sliding window of which the config does not say which layers have it
    native_context: int | None  # beyond it, the model needs dual-chunk attention
    dtype: str | None

    @property
    def longest_context(self) -> int:
        """A context this short needs no kind of attention that Eightfold lacks."""
        limits = (self.rope.longest, self.unplaced_window, self.native_context)
        return min(limit for limit in limits if limit is not None)

    @property
    def missing_feature(self) -> str | None:
        """The kind of attention that Eightfold would need for the whole context that the config gives."""
        if self.longest_context == self.rope.longest:
            return None
        if self.longest_context == self.unplaced_window:
            return "interleaved_sliding_window without layer_types"
        return "Dual-chunk attention"

    def for_context(self, tokens: int | None) -> "ModelConfig":
        """Without the windows that such a context never fills, since full attention has more kernels."""
        tokens = tokens or self.longest_context
        layers = []
        for layer in self.layers:
            window = layer.mixer.window if isinstance(layer.mixer, AttentionConfig) else None
            layers.append(layer.with_window(None) if window and window >= tokens else layer)
        return replace(self, layers=tuple(layers))

    def rope_tables(self, context: int, device: torch.device) -> RopeTables:
        sliding = self.sliding_rope.table(context).to(device) if self.sliding_rope else None
        return RopeTables(self.rope.table(context).to(device), sliding)

    def heads_of(self, layer: LayerConfig) -> tuple[int, int]:
        """The layer's count of KV heads, and their size."""
        attention = layer.mixer
        if not isinstance(attention, AttentionConfig):
            return self.kv_heads, self.head_size
        return attention.kv_heads or self.kv_heads, attention.head_size or self.head_size

    def cache_shape(self, layer: LayerConfig, dtype: torch.dtype, fp8: bool) -> AttentionShape:
        kv_heads, head_size = self.heads_of(layer)
        return AttentionShape(
            dtype=dtype,
            heads=self.heads,
            kv_heads=kv_heads,
            head_size=head_size,
            latent=self.latent,
            fp8_cache=fp8,
        )

    def block_parameters(self, *, active: bool) -> int:
        """The blocks' matrix entries: all of them, or only those `active` for one token."""
        return sum(
            self._attention_parameters(layer) + 3 * self.hidden * _mlp_width(layer, active)
            for layer in self.layers
        )

    @property
    def widest_step(self) -> int:
        """About the most activations that one token has at a time: in an FFN, in MLA or in DeltaNet."""
        widest = 3 * self.heads * self.latent
        for layer in self.layers:
            expert_results = layer.ffn.routing.top_k if isinstance(layer.ffn, MoEConfig) else 0
            widest = max(widest, 3 * _mlp_width(layer, active=True) + self.hidden * expert_results)
            if isinstance(layer.mixer, DeltaNetConfig):
                widest = max(widest, 2 * sum(layer.mixer.widths.values()))
        if self.embedding.per_layer:
            widest += 4 * len(self.layers) * self.embedding.per_layer.width
        return widest + 4 * self.hidden

    def _attention_parameters(self, layer: LayerConfig) -> int:
        mixer = layer.mixer
        if isinstance(mixer, DeltaNetConfig):
            return self.hidden * (sum(mixer.widths.values()) + mixer.widths["v"])
        if not isinstance(mixer, MLAConfig):
            kv_heads, head_size = self.heads_of(layer)
            kv_projections = len(mixer.projections) - 1
            q_sized_projections = 3 if mixer.output_gate else 2
            return self.hidden * (q_sized_projections * self.heads + kv_projections * kv_heads) * head_size
        q_width = self.heads * (mixer.qk_nope_head_dim + self.head_size)
        queries = mixer.q_lora_rank * (self.hidden + q_width) if mixer.q_lora_rank else self.hidden * q_width
        kv_a = self.hidden * (self.latent + self.head_size)
        kv_b = self.heads * self.latent * (mixer.qk_nope_head_dim + mixer.v_head_dim)
        output = self.hidden * self.heads * mixer.v_head_dim
        indexer = 0
        if own := mixer.own_indexer:
            indexer = own.heads * own.head_size * (mixer.q_lora_rank or 0)
            indexer += self.hidden * (own.head_size + own.heads)
        return queries + kv_a + kv_b + output + indexer


def _mlp_width(layer: LayerConfig, active: bool) -> int:
    mlp = layer.ffn
    if not isinstance(mlp, MoEConfig):
        return mlp.width
    experts = mlp.routing.top_k if active else mlp.experts
    return mlp.width * experts + mlp.shared_width
