"""Llama 2 and 3. Most other families keep its tensor names."""

from eightfold.layers.attention import AttentionConfig, AttentionNames
from eightfold.layers.mlp import MLPConfig, MLPNames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig
from eightfold.models.family import Family, ModelNames
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER

MODEL_NAMES = ModelNames(
    embedding="model.embed_tokens", layers="model.layers", norm="model.norm", head="lm_head"
)
ATTENTION_NAMES = AttentionNames(
    q="q_proj", k="k_proj", v="v_proj", o="o_proj", q_norm="q_norm", k_norm="k_norm"
)
MLP_NAMES = MLPNames(gate="gate_proj", up="up_proj", down="down_proj")


def read_attention(config: Fields) -> AttentionConfig:
    bias = config.flag("attention_bias")
    return AttentionConfig(qkv_bias=bias, out_bias=bias)


def read_layer(config: Fields, index: int) -> LayerConfig:
    mlp = MLPConfig(config.count("intermediate_size"), bias=config.flag("mlp_bias"))
    return LayerConfig(read_attention(config), mlp)


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", MLP_NAMES),
    )


FAMILY = Family(("LlamaForCausalLM",), read_layer, build_block, MODEL_NAMES, layer_types=(FULL_LAYER,))
