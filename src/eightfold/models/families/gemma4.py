"""Gemma 4: Gemma 3's layout with plain norms, normed values, and wider heads in its full layers.

The MoE model runs experts beside each MLP. The E series has per-layer embeddings, and its last layers read
earlier layers' caches.
"""

import re
from dataclasses import replace

from eightfold.errors import EightfoldError
from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.mlp_beside_moe import BranchNames
from eightfold.layers.moe import MoEConfig, MoENames
from eightfold.layers.per_layer_embedding import PerLayerConfig, PerLayerNames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import EmbeddingConfig, LayerConfig, ModelConfig
from eightfold.models.families import gemma3, llama
from eightfold.models.family import Family, layer_overrides, layer_slides, read_top_k, window_unless_null
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER, SLIDING_LAYER

BRANCH_NAMES = BranchNames(
    mlp="mlp",
    mlp_output_norm="post_feedforward_layernorm_1",
    moe=MoENames(router="router.proj", experts="experts", expert_scales="router.per_expert_scale"),
    moe_norm="pre_feedforward_layernorm_2",
    moe_output_norm="post_feedforward_layernorm_2",
    router_scale="router.scale",
)
PER_LAYER_NAMES = PerLayerNames(
    table="embed_tokens_per_layer", projection="per_layer_model_projection", norm="per_layer_projection_norm"
)
_TOWERS = ("vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio.")
_KV_MODULE = re.compile(r"\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")


def _slides(config: Fields, index: int) -> bool:
    """As in Transformers, the last layer is full whatever the config says."""
    return layer_slides(config, index, default=(index + 1) % 6 != 0) and index + 1 < config.count(
        "num_hidden_layers"
    )


def _cache_owner(config: Fields, index: int) -> int | None:
    """For a layer without a cache of its own, the last layer of its type that has one."""
    owners = config.count("num_hidden_layers") - config.count("num_kv_shared_layers", 0, least=0)
    if index < owners:
        return None
    for owner in reversed(range(owners)):
        if _slides(config, owner) == _slides(config, index):
            return owner
    raise EightfoldError(
        f"num_kv_shared_layers leaves layer {index} no earlier layer of its type to share with."
    )


def _read_heads(config: Fields, index: int) -> tuple[int, int]:
    """A layer's KV heads and their size. Transformers 5 saves the hub's two keys as `per_layer_config`."""
    kv_heads = config.count("num_key_value_heads", config.get("num_attention_heads"))
    head_size = config.count("head_dim")
    if config.get("per_layer_config") is not None:
        layer = layer_overrides(config, index)
        return layer.count("num_key_value_heads", kv_heads), layer.count("head_dim", head_size)
    if _slides(config, index):
        return kv_heads, head_size
    if config.flag("attention_k_eq_v"):
        kv_heads = config.count("num_global_key_value_heads", kv_heads)
    return kv_heads, config.count("global_head_dim", 512)


def _read_attention(config: Fields, index: int) -> AttentionConfig:
    if config.get("use_bidirectional_attention") != "vision":  # that concerns images alone
        config.require("use_bidirectional_attention", False)
    kv_heads, head_size = _read_heads(config, index)
    return llama.read_attention(config)._replace(
        qk_norm="learned",
        value_norm=True,
        scale=1.0,
        kv_heads=kv_heads,
        head_size=head_size,
        sliding_rope=_slides(config, index),
        keys_as_values=config.flag("attention_k_eq_v") and not _slides(config, index),
        cache_owner=_cache_owner(config, index),
    )


def read_layer(config: Fields, index: int) -> LayerConfig:
    attention = _read_attention(config, index)
    activation = gemma3.read_activation(config)
    width = config.count("intermediate_size")
    if attention.cache_owner is not None and config.flag("use_double_wide_mlp"):
        width *= 2
    if not config.flag("enable_moe_block"):
        return LayerConfig(attention, MLPConfig(width, activation=activation))
    experts = config.count("num_experts")
    routing = Routing(read_top_k(config, experts, "top_k_experts"), normalize=True)
    expert_width = config.count("moe_intermediate_size", config.get("expert_intermediate_size"))
    return LayerConfig(
        attention, MoEConfig(experts, expert_width, routing, shared_width=width, activation=activation)
    )


def read_window(config: Fields, index: int) -> int | None:
    return window_unless_null(config, default=None) if _slides(config, index) else None


def read_embedding(config: Fields) -> EmbeddingConfig:
    embedding = gemma3.read_embedding(config)
    width = config.count("hidden_size_per_layer_input", least=0)
    if width == 0:
        return embedding
    vocabulary = config.count("vocab_size_per_layer_input", 262_144)
    if vocabulary < config.count("vocab_size"):
        raise EightfoldError(f"vocab_size_per_layer_input ({vocabulary}) is less than vocab_size.")
    return embedding._replace(per_layer=PerLayerConfig(width, vocabulary, gemma3.read_activation(config)))


def build_block(parts: BlockParts) -> Block:
    has_experts = isinstance(parts.config.layers[parts.index].ffn, MoEConfig)
    has_input = parts.config.embedding.per_layer is not None
    block = Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        mixer_output_norm=parts.output_norm("post_attention_layernorm"),
        ffn_norm=parts.norm("pre_feedforward_layernorm"),
        ffn=parts.mlp_beside_moe(BRANCH_NAMES, llama.MLP_NAMES)
        if has_experts
        else parts.ffn("mlp", llama.MLP_NAMES),
        ffn_output_norm=parts.output_norm(
            "post_feedforward_layernorm", None if has_input else "layer_scalar"
        ),
    )
    if has_input:
        block.per_layer_input = parts.per_layer_input("per_layer_input_gate", "per_layer_projection")
        block.per_layer_output_norm = parts.output_norm("post_per_layer_input_norm", "layer_scalar")
    return block


def is_unused(config: ModelConfig, tensor_name: str) -> bool:
    """The towers, and the keys' and values' tensors that a layer without its own cache may still store."""
    if tensor_name.removeprefix("model.").startswith(_TOWERS):
        return True
    match = _KV_MODULE.search(tensor_name)
    if not match or int(match[1]) >= len(config.layers):
        return False
    attention = config.layers[int(match[1])].mixer
    return isinstance(attention, AttentionConfig) and attention.cache_owner is not None


FAMILY = Family(
    ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    defaults={
        **gemma3.FAMILY.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    is_unused=is_unused,
    read_window=read_window,
    read_embedding=read_embedding,
    per_layer_names=PER_LAYER_NAMES,
    per_layer_keys=("num_key_value_heads", "head_dim"),
    arithmetic_keys=("final_logit_softcapping", "use_bidirectional_attention"),
    rope_by_layer_type={
        FULL_LAYER: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING_LAYER: {"rope_theta": 1e4},
    },
)

# The same text model, beside embedders in place of towers.
UNIFIED = replace(
    FAMILY,
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    defaults={
        **FAMILY.defaults,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262_144,
    },
)
