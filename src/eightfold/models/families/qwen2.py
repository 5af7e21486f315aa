"""Qwen2 and Qwen2.5: Llama with a bias on q, k and v."""

from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, layer_slides, window_unless_null
from eightfold.models.fields import Fields
from eightfold.models.rope import SLIDING_LAYER


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(AttentionConfig(qkv_bias=True), MLPConfig(config.count("intermediate_size")))


def uses_windows(config: Fields) -> bool:
    """`use_sliding_window: false` turns them off, whatever `layer_types` says."""
    return config.flag("use_sliding_window", SLIDING_LAYER in config.get("layer_types", []))


def read_window(config: Fields, index: int) -> int | None:
    if not uses_windows(config):
        return None
    first_sliding_layer = config.count("max_window_layers", 28, least=0)
    return window_unless_null(config) if layer_slides(config, index, index >= first_sliding_layer) else None


FAMILY = Family(
    ("Qwen2ForCausalLM",), read_layer, llama.build_block, llama.MODEL_NAMES, read_window=read_window
)
