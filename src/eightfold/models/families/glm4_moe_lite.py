"""GLM-4.7-Flash: DeepSeek-V3 with other defaults. Its config may list which layers have experts."""

from dataclasses import replace

from eightfold.errors import EightfoldError
from eightfold.layers.mlp import MLPConfig
from eightfold.layers.moe import MoEConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import deepseek_v3, glm4_moe
from eightfold.models.fields import Fields


def read_layer(config: Fields, index: int) -> LayerConfig:
    return LayerConfig(deepseek_v3.read_mla(config, default_q_lora_rank=768), read_ffn(config, index))


def read_ffn(config: Fields, index: int) -> MLPConfig | MoEConfig:
    match config.entry("mlp_layer_types", index, None):
        case None:
            return deepseek_v3.read_ffn(config, index)
        case "dense":
            return MLPConfig(config.count("intermediate_size"))
        case "sparse":
            return deepseek_v3.read_moe(config)
        case kind:
            raise EightfoldError(f"mlp_layer_types has {kind!r}; Eightfold has dense and sparse.")


FAMILY = replace(
    deepseek_v3.FAMILY,
    architectures=("Glm4MoeLiteForCausalLM",),
    read_layer=read_layer,
    defaults=glm4_moe.DEFAULTS | {"routed_scaling_factor": 1.8},
    other_model_types=(),
)
