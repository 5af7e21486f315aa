"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest, and a gated shared expert."""

from functools import partial

from eightfold.errors import EightfoldError
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.delta_net import DeltaNetConfig, DeltaNetNames
from eightfold.layers.moe import MoEConfig
from eightfold.models.block import Block, Mixer
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.families import llama, qwen3, qwen3_moe
from eightfold.models.family import Family, MTPLayout
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER

_LINEAR_LAYER = "linear_attention"
_MOE_NAMES = qwen3_moe.MOE_NAMES._replace(shared_experts="shared_expert", shared_gate="shared_expert_gate")
DELTA_NET_NAMES = DeltaNetNames(
    qkvz={"in_proj_qkvz": "qkvz"},
    ba={"in_proj_ba": "ba"},
    by_key_head=True,
    conv="conv1d",
    log_rate="A_log",
    decay_bias="dt_bias",
    norm="norm",
    o="out_proj",
)
_MTP = MTPLayout(
    count_key="mtp_num_hidden_layers",
    settings={"layer_types": None, "full_attention_interval": 1, "decoder_sparse_step": 1},
    prefix="mtp",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    projection="fc",
    block="layers.0",
    norm="norm",
    unused=(r"layers\.[1-9]", r"layers\.0\.mlp\.shared_expert_gate\."),
)


def read_mixer(config: Fields, index: int) -> AttentionConfig | DeltaNetConfig:
    config.require("use_sliding_window", False)
    is_full = (index + 1) % config.count("full_attention_interval", 4) == 0
    kind = config.entry("layer_types", index, FULL_LAYER if is_full else _LINEAR_LAYER)
    if kind == _LINEAR_LAYER:
        return _read_delta_net(config)
    gated = config.flag("attn_output_gate", True)
    return qwen3.read_attention(config)._replace(zero_centered_qk_norm=True, output_gate=gated)


def _read_delta_net(config: Fields) -> DeltaNetConfig:
    if config.get("output_gate_type") != "silu":  # which is another name for swish
        config.require("output_gate_type", "swish")
    key_heads = config.count("linear_num_key_heads", 16)
    value_heads = config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise EightfoldError(
            f"linear_num_value_heads ({value_heads}) is no multiple of linear_num_key_heads ({key_heads})."
        )
    conv_size = config.count("linear_conv_kernel_dim", 4)
    if conv_size == 1:
        raise EightfoldError("linear_conv_kernel_dim 1 is not supported; it must be at least 2.")
    key_size = config.count("linear_key_head_dim", 128)
    value_size = config.count("linear_value_head_dim", 128)
    return DeltaNetConfig(key_heads, value_heads, key_size, value_size, conv_size)


def read_layer(config: Fields, index: int) -> LayerConfig:
    ffn = qwen3_moe.read_layer(config, index).ffn
    if isinstance(ffn, MoEConfig):
        ffn = ffn._replace(shared_width=config.count("shared_expert_intermediate_size", 512, least=0))
    return LayerConfig(read_mixer(config, index), ffn)


def build_block(delta_net_names: DeltaNetNames, parts: BlockParts) -> Block:
    mixer: Mixer
    if isinstance(parts.config.layers[parts.index].mixer, DeltaNetConfig):
        mixer = parts.delta_net("linear_attn", delta_net_names)
    else:
        mixer = parts.attention("self_attn", llama.ATTENTION_NAMES)
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=mixer,
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES, _MOE_NAMES),
    )


def is_unused(config: ModelConfig, tensor_name: str) -> bool:
    """Multi-token prediction, Qwen3.5's vision tower, and the gate of a shared expert of width 0."""
    if ".shared_expert_gate." in tensor_name and not any(
        _has_shared_expert(layer) for layer in config.layers
    ):
        return True
    return tensor_name.startswith(("mtp.", "model.visual.", "visual."))


def _has_shared_expert(layer: LayerConfig) -> bool:
    return isinstance(layer.ffn, MoEConfig) and layer.ffn.shared_width > 0


FAMILY = Family(
    ("Qwen3NextForCausalLM",),
    read_layer,
    partial(build_block, DELTA_NET_NAMES),
    llama.MODEL_NAMES,
    defaults={
        "head_dim": 256,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
    },
    is_unused=is_unused,
    layer_types=(_LINEAR_LAYER, FULL_LAYER),
    rope_keys=("partial_rotary_factor",),
    zero_centered_norms=True,
    mtp=_MTP,
)
