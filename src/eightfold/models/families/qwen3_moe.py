"""Qwen3-MoE: Qwen3's attention, and experts chosen by a softmax."""

from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.moe import MoEConfig, MoENames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama, qwen2, qwen3
from eightfold.models.family import Family, layer_slides, read_top_k, window_unless_null
from eightfold.models.fields import Fields

MOE_NAMES = MoENames(router="gate", experts="experts")


def read_layer(config: Fields, index: int) -> LayerConfig:
    if index in config.integers("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1):
        return qwen3.read_layer(config, index)
    experts = config.count("num_experts", config.get("num_local_experts"), least=0)
    if experts == 0:
        return qwen3.read_layer(config, index)
    routing = Routing(read_top_k(config, experts), normalize=config.flag("norm_topk_prob"))
    moe = MoEConfig(experts, config.count("moe_intermediate_size"), routing)
    return LayerConfig(qwen3.read_attention(config), moe)


def read_window(config: Fields, index: int) -> int | None:
    """Unlike dense Qwen3, it has no `max_window_layers`."""
    slides = qwen2.uses_windows(config) and layer_slides(config, index, default=True)
    return window_unless_null(config) if slides else None


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES, MOE_NAMES),
    )


FAMILY = Family(("Qwen3MoeForCausalLM",), read_layer, build_block, llama.MODEL_NAMES, read_window=read_window)
