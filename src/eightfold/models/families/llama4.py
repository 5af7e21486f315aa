"""Llama 4's text model. Layers with rope attend within chunks, and those without see the whole context."""

from eightfold.kernels.attention.rope.op import Temperature
from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.moe import MoEConfig, MoENames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, read_top_k
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER

_CHUNKED_LAYER = "chunked_attention"
MOE_NAMES = MoENames(router="router", experts="experts", shared_experts="shared_expert", input_major=True)


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(_read_attention(config, index), _read_ffn(config, index))


def _read_attention(config: Fields, index: int) -> AttentionConfig:
    bias = config.flag("attention_bias")
    attention = AttentionConfig(qkv_bias=bias, out_bias=bias)
    # Despite its name, 1 in this list means that the layer has rope.
    has_rope = config.entry("no_rope_layers", index, (index + 1) % config.count("no_rope_layer_interval", 4))
    if has_rope:
        # Its QK norm comes after rope. Rope keeps lengths, so a norm with no weights may as well come before.
        has_qk_norm = config.flag("use_qk_norm", True)
        attention = attention._replace(qk_norm="weightless" if has_qk_norm else None, rope="interleaved")
    else:
        attention = attention._replace(rope="none", temperature=_read_temperature(config))

    kind = config.entry("layer_types", index, _CHUNKED_LAYER if has_rope else FULL_LAYER)
    # A null chunk size turns chunking off. An absent one is the default.
    if kind == _CHUNKED_LAYER and config.values.get("attention_chunk_size", True):
        attention = attention._replace(chunk=config.count("attention_chunk_size", 8192))
    return attention


def _read_temperature(config: Fields) -> Temperature | None:
    # Early configs have the integer 4 for true.
    is_tuned = config.get("attn_temperature_tuning") == 4 or config.flag("attn_temperature_tuning", True)
    if not is_tuned or config.get("attn_scale") == 0:
        return None
    return Temperature(config.number("attn_scale", 0.1), config.count("floor_scale", 8192))


def _read_ffn(config: Fields, index: int) -> MLPConfig | MoEConfig:
    is_moe = (index + 1) % config.count("interleave_moe_layer_step", 1) == 0
    if config.get("moe_layers") is not None:
        is_moe = index in config.integers("moe_layers")
    if not is_moe:
        return MLPConfig(config.count("intermediate_size_mlp"))
    experts = config.count("num_local_experts")
    width = config.count("intermediate_size")
    routing = Routing(read_top_k(config, experts), sigmoid=True)
    return MoEConfig(experts, width, routing, weigh_input=True, shared_width=width)


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("feed_forward", llama.MLP_NAMES, MOE_NAMES),
    )


def is_unused(config: ModelConfig, tensor_name: str) -> bool:
    return tensor_name.startswith(("vision_model.", "multi_modal_projector."))


FAMILY = Family(
    ("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    defaults={"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500_000},
    is_unused=is_unused,
    layer_types=(_CHUNKED_LAYER, FULL_LAYER),
    rope_keys=("no_rope_layers", "no_rope_layer_interval"),
)
