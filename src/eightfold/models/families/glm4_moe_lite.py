"""GLM-4.7-Flash: DeepSeek-V3 with other defaults. Its config may list which layers have experts."""

from dataclasses import replace

from eightfold.errors import EightfoldError
from eightfold.layers.mlp import MLPConfig
from eightfold.models.config import LayerConfig
from eightfold.models.families import deepseek_v3, glm4_moe
from eightfold.models.fields import Fields


def read_layer(config: Fields, index: int) -> LayerConfig:
    mla = deepseek_v3.read_mla(config, default_q_lora_rank=768)
    match config.entry("mlp_layer_types", index, None):
        case None:
            return LayerConfig(mla, deepseek_v3.read_ffn(config, index))
        case "dense":
            return LayerConfig(mla, MLPConfig(config.count("intermediate_size")))
        case "sparse":
            return LayerConfig(mla, deepseek_v3.read_moe(config))
        case kind:
            raise EightfoldError(f"mlp_layer_types has {kind!r}; Eightfold has dense and sparse.")


FAMILY = replace(
    deepseek_v3.FAMILY,
    architectures=("Glm4MoeLiteForCausalLM",),
    read_layer=read_layer,
    defaults=glm4_moe.DEFAULTS | {"routed_scaling_factor": 1.8},
    other_model_types=(),
)
