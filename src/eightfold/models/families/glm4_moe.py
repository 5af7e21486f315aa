"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and ordinary attention with partial rope."""

from eightfold.layers.attention import AttentionConfig
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig
from eightfold.models.families import deepseek_v3, llama
from eightfold.models.family import Family
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER

DEFAULTS = {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}


def read_layer(config: Fields, index: int) -> LayerConfig:
    attention = AttentionConfig(
        qkv_bias=config.flag("attention_bias"), qk_norm="learned" if config.flag("use_qk_norm") else None
    )
    return LayerConfig(attention, deepseek_v3.read_ffn(config, index))


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES, deepseek_v3.MOE_NAMES),
    )


FAMILY = Family(
    ("Glm4MoeForCausalLM",),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    defaults=DEFAULTS | {"num_key_value_heads": 8, "partial_rotary_factor": 0.5, "routed_scaling_factor": 1},
    is_unused=deepseek_v3.is_unused,
    layer_types=(FULL_LAYER,),
    rope_keys=("partial_rotary_factor",),
    mtp=deepseek_v3.MTP,
)
