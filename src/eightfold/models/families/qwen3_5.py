"""Qwen3.5 and 3.6, dense and MoE: Qwen3-Next with its DeltaNet projections stored apart."""

from dataclasses import replace
from functools import partial

from eightfold.layers.mlp import MLPConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import qwen3_next
from eightfold.models.fields import Fields

_DELTA_NET_NAMES = qwen3_next.DELTA_NET_NAMES._replace(
    qkvz={"in_proj_qkv": "qkv", "in_proj_z": "z"}, ba={"in_proj_b": "b", "in_proj_a": "a"}, by_key_head=False
)


def read_dense_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(qwen3_next.read_mixer(config, index), MLPConfig(config.count("intermediate_size")))


def read_moe_layer(config: Fields, index: int) -> LayerConfig:
    config.require("norm_topk_prob", True)
    return qwen3_next.read_layer(config, index)


DENSE = replace(
    qwen3_next.FAMILY,
    architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    read_layer=read_dense_layer,
    build_block=partial(qwen3_next.build_block, _DELTA_NET_NAMES),
    defaults={**qwen3_next.FAMILY.defaults, "num_key_value_heads": 4},
    # Text has the same position on all of mrope's axes, which makes it plain rope.
    rope_keys=("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
)

MOE = replace(
    DENSE,
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    read_layer=read_moe_layer,
    defaults=qwen3_next.FAMILY.defaults,
)
