"""Mistral, alone or as the text model of Mistral 3: Llama with a sliding window, if it has one."""

from eightfold.models.families import llama
from eightfold.models.family import Family, is_vision_tensor, layer_slides, window_unless_null
from eightfold.models.fields import Fields


def read_window(config: Fields, index: int) -> int | None:
    if not layer_slides(config, index, default=True):
        return None
    if config.get("interleaved_sliding_window") is not None:
        return config.count("interleaved_sliding_window")
    return window_unless_null(config)


FAMILY = Family(
    ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"),
    llama.read_layer,
    llama.build_block,
    llama.MODEL_NAMES,
    defaults={"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072},
    is_unused=is_vision_tensor,
    read_window=read_window,
    other_model_types=("ministral", "mistral3"),
)
