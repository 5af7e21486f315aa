"""Dense Qwen3: Llama with an RMS norm on each head of q and k."""

from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama, qwen2
from eightfold.models.family import Family
from eightfold.models.fields import Fields


def read_attention(config: Fields) -> AttentionConfig:
    bias = config.flag("attention_bias")
    return AttentionConfig(qkv_bias=bias, out_bias=bias, qk_norm="learned")


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(read_attention(config), MLPConfig(config.count("intermediate_size")))


FAMILY = Family(
    ("Qwen3ForCausalLM",),
    read_layer,
    llama.build_block,
    llama.MODEL_NAMES,
    defaults={"head_dim": 128},
    read_window=qwen2.read_window,
)
