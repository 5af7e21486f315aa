"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 whose MLA attends only to the tokens that an indexer chooses."""

import re
from dataclasses import replace
from functools import partial

from eightfold.errors import EightfoldError
from eightfold.layers.indexer import IndexerConfig
from eightfold.layers.mla import MLAConfig
from eightfold.models.config import LayerConfig, ModelConfig
from eightfold.models.families import deepseek_v3, glm4_moe_lite
from eightfold.models.fields import Fields

_IS_SHARED = {"full": False, "F": False, "shared": True, "S": True}
_MAX_TOP_K = 2**16  # each token of a step has a list this long


def read_layer(
    config: Fields, index: int, default_q_lora_rank: int, interleaves_indexer: bool
) -> LayerConfig:
    config.require("mlp_bias", False)
    config.require("index_kpool", 1)
    mla = deepseek_v3.read_mla(config, default_q_lora_rank)
    if mla.q_lora_rank is None:
        raise EightfoldError("q_lora_rank is null, but the indexer makes its queries from the query latent.")
    indexer = _read_indexer(config, index, interleaves_indexer)
    return LayerConfig(mla._replace(indexer=indexer), glm4_moe_lite.read_ffn(config, index))


def _read_indexer(config: Fields, index: int, interleaved: bool) -> IndexerConfig:
    indexer = IndexerConfig(
        heads=config.count("index_n_heads", 64),
        head_size=config.count("index_head_dim", 128),
        top_k=config.count("index_topk", 2048),
        interleaved=config.flag("indexer_rope_interleave", interleaved),
        shared=_is_shared(config, index),
    )
    rotary_size = config.count("qk_rope_head_dim")
    if indexer.head_size < rotary_size:
        raise EightfoldError(
            f"index_head_dim ({indexer.head_size}) must be at least qk_rope_head_dim ({rotary_size})."
        )
    if indexer.top_k > _MAX_TOP_K:
        raise EightfoldError(f"index_topk is {indexer.top_k}, and the limit is {_MAX_TOP_K}.")
    return indexer


def _is_shared(config: Fields, index: int) -> bool:
    """A config may say so in three ways, and the first that it has counts."""
    if config.get("indexer_types") or config.get("index_topk_pattern"):
        key = "indexer_types" if config.get("indexer_types") else "index_topk_pattern"
        kinds = config.get(key)
        listed = Fields({key: list(kinds) if isinstance(kinds, str) else kinds}, config.where)
        kind = listed.entry(key, index, None)
        if not isinstance(kind, str) or kind not in _IS_SHARED:
            raise EightfoldError(f"{key} has {kind!r}; Eightfold has full (F) and shared (S).")
        is_shared = _IS_SHARED[kind]
    else:
        key = "index_skip_topk_offset"
        period = max(config.count("index_topk_freq", 1, least=0), 1)
        is_shared = max(index + 1 - config.count(key, 2, least=0), 0) % period != 0
    if is_shared and index == 0:
        raise EightfoldError(f"By {key}, the first layer shares an indexer, but there is none before it.")
    return is_shared


def is_unused(config: ModelConfig, tensor_name: str) -> bool:
    """Also the indexer that a checkpoint may still hold for a layer that shares another's choice."""
    if deepseek_v3.is_unused(config, tensor_name):
        return True
    layer = re.match(r"model\.layers\.(\d+)\.self_attn\.indexer\.", tensor_name)
    mla = config.layers[int(layer[1])].mixer if layer else None
    return isinstance(mla, MLAConfig) and mla.own_indexer is None


DEEPSEEK = replace(
    deepseek_v3.FAMILY,
    architectures=("DeepseekV32ForCausalLM",),
    read_layer=partial(read_layer, default_q_lora_rank=1536, interleaves_indexer=False),
    is_unused=is_unused,
    layer_types=("deepseek_sparse_attention",),
    rope_keys=(*deepseek_v3.FAMILY.rope_keys, "indexer_rope_interleave"),
    other_model_types=(),
)
GLM = replace(
    DEEPSEEK,
    architectures=("GlmMoeDsaForCausalLM",),
    read_layer=partial(read_layer, default_q_lora_rank=2048, interleaves_indexer=True),
    defaults={"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "index_n_heads": 32},
)
