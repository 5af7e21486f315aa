"""MiniMax-M2: Mixtral with a sigmoid router, partial rope, and norms over all of q's and k's heads."""

from functools import partial

from eightfold.errors import EightfoldError
from eightfold.layers.attention import AttentionConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import deepseek_v3, llama, mixtral
from eightfold.models.family import Family
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER

MOE_NAMES = mixtral.MOE_NAMES._replace(router_bias="e_score_correction_bias")
# MiniMax's configs also have the switches of its other models.
_REQUIRED = {
    "attention_bias": False,
    "attn_window_size": None,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 1,
    "shared_intermediate_size": 0,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
}


def read_layer(config: Fields, index: int) -> LayerConfig:
    for key, supported in _REQUIRED.items():
        config.require(key, supported)
    kind = config.entry("attn_type_list", index, 1)
    if kind != 1:
        raise EightfoldError(f"attn_type_list has {kind!r}; Eightfold has 1, which is full attention.")
    attention = AttentionConfig(qk_norm="across heads" if config.flag("use_qk_norm", True) else None)
    return LayerConfig(attention, mixtral.read_moe(config, sigmoid=True))


FAMILY = Family(
    ("MiniMaxM2ForCausalLM",),
    read_layer,
    partial(mixtral.build_block, moe_names=MOE_NAMES),
    llama.MODEL_NAMES,
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6},
    is_unused=deepseek_v3.is_unused,
    layer_types=(FULL_LAYER,),
    rope_keys=("partial_rotary_factor", "rotary_dim"),
)
