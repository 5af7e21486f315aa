"""Qwen2 and Qwen2.5: Llama with a bias on q, k and v."""

from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama
from eightfold.models.family import Family
from eightfold.models.fields import Fields


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(AttentionConfig(qkv_bias=True), MLPConfig(config.count("intermediate_size")))


FAMILY = Family(("Qwen2ForCausalLM",), read_layer, llama.build_block, llama.MODEL_NAMES)
