"""DeepSeek-V3, R1 and Kimi-K2: MLA, shared experts, and experts chosen by a sigmoid in the best groups."""

import re

from eightfold.errors import EightfoldError
from eightfold.kernels.moe.router.op import Routing
from eightfold.layers.indexer import IndexerNames
from eightfold.layers.mla import MLAConfig, MLANames
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.moe import MoEConfig, MoENames
from eightfold.models.block import Block
from eightfold.models.block_parts import BlockParts
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, MTPLayout, read_top_k
from eightfold.models.fields import Fields
from eightfold.models.rope import FULL_LAYER, softmax_gain

MLA_NAMES = MLANames(
    q="q_proj",
    q_a="q_a_proj",
    q_a_norm="q_a_layernorm",
    q_b="q_b_proj",
    kv_a="kv_a_proj_with_mqa",
    kv_a_norm="kv_a_layernorm",
    kv_b="kv_b_proj",
    o="o_proj",
    indexer=IndexerNames(
        "indexer.wq_b", "indexer.wk", "indexer.k_norm", "indexer.weights_proj"
    ),  # from V3.2 on
)
MOE_NAMES = MoENames(
    router="gate",
    experts="experts",
    router_bias="gate.e_score_correction_bias",
    shared_experts="shared_experts",
)
MTP = MTPLayout(
    count_key="num_nextn_predict_layers",
    # The lists that have an entry for each layer leave this one out. It never shares an indexer.
    settings=dict.fromkeys(
        ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern", "index_topk_freq")
    ),
    prefix="model.layers.{layers}",
    embedding_norm="enorm",
    hidden_norm="hnorm",
    projection="eh_proj",
    block="",
    norm="shared_head.norm",
    unused=(r"embed_tokens\.", r"shared_head\.head\."),  # copies of the model's own
)


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(read_mla(config), read_ffn(config, index))


def read_ffn(config: Fields, index: int) -> MLPConfig | MoEConfig:
    if index < config.count("first_k_dense_replace", 3, least=0) or index % config.count("moe_layer_freq", 1):
        return MLPConfig(config.count("intermediate_size"))
    return read_moe(config)


# Where `config.values` is read below, a null turns the feature off, and only an absent key is the default.


def read_mla(config: Fields, default_q_lora_rank: int = 1536) -> MLAConfig:
    config.require("attention_bias", False)
    qk_nope_head_dim = config.count("qk_nope_head_dim")
    compresses_queries = config.values.get("q_lora_rank", True)
    return MLAConfig(
        q_lora_rank=config.count("q_lora_rank", default_q_lora_rank) if compresses_queries else None,
        kv_lora_rank=config.count("kv_lora_rank"),
        qk_nope_head_dim=qk_nope_head_dim,
        v_head_dim=config.count("v_head_dim"),
        interleaved=config.flag("rope_interleave", "rope_interleave" not in config.values),
        scale=softmax_gain(config) * (qk_nope_head_dim + config.count("qk_rope_head_dim")) ** -0.5,
    )


def read_moe(config: Fields) -> MoEConfig:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    experts = config.count("n_routed_experts")
    width = config.count("moe_intermediate_size")
    groups = config.count("n_group", 8)
    kept_groups = config.count("topk_group", 4)
    if experts % groups or kept_groups > groups or (groups > 1 and experts == groups):
        raise EightfoldError(
            f"n_group ({groups}) must cut n_routed_experts ({experts}) into equal groups of two or more, "
            f"and be at least topk_group ({kept_groups})."
        )
    routing = Routing(
        read_top_k(config, experts // groups * kept_groups),
        sigmoid=True,
        normalize=config.flag("norm_topk_prob", "norm_topk_prob" not in config.values),
        factor=config.number("routed_scaling_factor", 2.5),
        groups=groups,
        kept_groups=kept_groups,
    )
    shared_experts = config.count(
        "n_shared_experts", 0 if "n_shared_experts" in config.values else 1, least=0
    )
    return MoEConfig(experts, width, routing, shared_width=width * shared_experts)


def build_block(parts: BlockParts) -> Block:
    return Block(
        mixer_norm=parts.norm("input_layernorm"),
        mixer=parts.mla("self_attn", MLA_NAMES),
        ffn_norm=parts.norm("post_attention_layernorm"),
        ffn=parts.ffn("mlp", llama.MLP_NAMES, MOE_NAMES),
    )


def is_unused(config: ModelConfig, tensor_name: str) -> bool:
    """The multi-token prediction (MTP) layers, which are stored after the last layer."""
    layer = re.match(r"model\.layers\.(\d+)\.", tensor_name)
    return layer is not None and int(layer[1]) >= len(config.layers)


FAMILY = Family(
    ("DeepseekV3ForCausalLM",),
    read_layer,
    build_block,
    llama.MODEL_NAMES,
    is_unused=is_unused,
    layer_types=(FULL_LAYER,),
    rope_keys=("qk_rope_head_dim", "rope_interleave"),
    other_model_types=("kimi_k2",),
    mtp=MTP,
)
