"""Mixtral: Llama's attention, and experts chosen by a softmax whose top weights are scaled to sum to 1."""

from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.attention import AttentionConfig
from eightfold.layers.mlp import MLPNames
from eightfold.layers.moe import MoEConfig, MoENames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, read_top_k
from eightfold.models.fields import Fields

MOE_NAMES = MoENames(router="gate", experts="experts")
EXPERT_NAMES = MLPNames(gate="w1", up="w3", down="w2")


def read_layer(config: Fields, index: int) -> LayerConfig:
    config.require("attention_bias", False)
    return LayerConfig(AttentionConfig(), read_moe(config, sigmoid=False))


def read_moe(config: Fields, sigmoid: bool) -> MoEConfig:
    experts = config.count("num_local_experts" if config.get("num_experts") is None else "num_experts")
    routing = Routing(read_top_k(config, experts), sigmoid=sigmoid, normalize=True)
    return MoEConfig(experts, config.count("intermediate_size"), routing)


def build_block(parts: BlockParts, moe_names: MoENames = MOE_NAMES) -> Block:
    # Transformers 5 has Qwen's names for these in memory, and some writers keep them.
    moe = "mlp" if parts.has_linear("mlp.gate") else "block_sparse_moe"
    expert_names = llama.MLP_NAMES if parts.has_linear(f"{moe}.experts.0.gate_proj") else EXPERT_NAMES
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.attention("self_attn", llama.ATTENTION_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn(moe, expert_names, moe_names),
    )


FAMILY = Family(
    ("MixtralForCausalLM",),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    defaults={
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
)
