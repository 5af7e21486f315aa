"""Ministral 3 and Devstral 2: Mistral with queries that grow once the original context is passed."""

from eightfold.errors import EightfoldError
from eightfold.kernels.attention.rope.op import ZeroBasedTemperature
from eightfold.models.config import LayerConfig
from eightfold.models.families import llama
from eightfold.models.family import Family, is_vision_tensor
from eightfold.models.fields import Fields
from eightfold.models.rope import rope_fields


def read_layer(config: Fields, index: int) -> LayerConfig:
    rope = rope_fields(config)
    if not rope.values:
        raise EightfoldError("config.json has no rope_parameters.")
    layer = llama.read_layer(config, index)
    gain = rope.number("llama_4_scaling_beta", 0, may_be_zero=True)
    if gain == 0:
        return layer
    temperature = ZeroBasedTemperature(gain, rope.count("original_max_position_embeddings"))
    return layer._replace(mixer=llama.read_attention(config)._replace(temperature=temperature))


FAMILY = Family(
    ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"),
    read_layer,
    llama.build_block,
    llama.MODEL_NAMES,
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    is_unused=is_vision_tensor,
    rope_keys=("llama_4_scaling_beta",),
    other_model_types=("mistral3",),
)
