"""gpt-oss: attention sinks, a window in every other layer, a clamped activation, and biases throughout."""

from eightfold.errors import EightfoldError
from eightfold.kernels.rowwise.op import SWIGLU_ALPHA, SWIGLU_LIMIT
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.moe import MoENames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama, mixtral
from eightfold.models.family import Family, layer_slides, window_unless_null
from eightfold.models.fields import Fields

MOE_NAMES = MoENames(
    router="router", experts="experts", logit_bias="router.bias", input_major=True, interleaved=True
)
# Transformers reads none of these, so a config with another value was written for other code.
_REQUIRED = {
    "swiglu_limit": SWIGLU_LIMIT,
    "swiglu_alpha": SWIGLU_ALPHA,
    "norm_topk_prob": True,
}


def read_layer(config: Fields, index: int) -> LayerConfig:
    for key, supported in _REQUIRED.items():
        config.require(key, supported)
    if config.get("rope_parameters") is None and config.get("rope_scaling") is None:
        raise EightfoldError(
            "config.json has neither rope_parameters nor rope_scaling to say whether rope is scaled."
        )
    bias = config.flag("attention_bias", True)
    attention = AttentionConfig(qkv_bias=bias, out_bias=bias, sinks=True)
    # A softmax of the top k logits equals Mixtral's softmax of all, scaled to sum to 1 over the top k.
    moe = mixtral.read_moe(config, sigmoid=False)
    # The config's `hidden_act` says silu, and is not meant.
    return LayerConfig(attention, moe._replace(activation="clamped_swiglu", bias=True))


def read_window(config: Fields, index: int) -> int | None:
    slides = layer_slides(config, index, default=index % 2 == 0)
    return window_unless_null(config, default=128) if slides else None


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES, MOE_NAMES),
    )


FAMILY = Family(
    ("GptOssForCausalLM",),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
    },
    read_window=read_window,
    arithmetic_keys=("swiglu_limit", "swiglu_alpha"),
)
