"""What the configs of EAGLE-3 and DFlash share, in their authors' layouts and in that of `speculators`."""

from dataclasses import replace
from typing import NamedTuple

from eightfold.errors import EightfoldError
from eightfold.models.config import ModelConfig
from eightfold.models.family import layer_slides
from eightfold.models.fields import Fields
from eightfold.models.hf_config import read_config
from eightfold.models.rope import FULL_LAYER, SLIDING_LAYER

SPECULATORS_KEY = "speculators_model_type"
_MAX_TAPS = 64


class HeadConfig(NamedTuple):
    """Of a draft that reads the target's hidden states."""

    model: ModelConfig
    head_width: int  # the tokens that it can draft
    sliding: tuple[bool, ...]  # for each layer, even if the context is too short to fill its window
    default_drafts: int | None
    is_speculators: bool


def is_speculators(config: Fields) -> bool:
    return config.get(SPECULATORS_KEY) is not None


def layer_fields(config: Fields) -> Fields:
    """The part of the config that has the layers' shapes."""
    key = "transformer_layer_config"
    return Fields(config.get(key), key) if is_speculators(config) else config


def read_head_config(config: Fields, target: ModelConfig, context: int, qk_norm: bool) -> HeadConfig:
    """The layers are Qwen3's with `qk_norm`, and else Llama's, whatever architecture the config names."""
    layers = layer_fields(config)
    values = layers.values | {"architectures": ["Qwen3ForCausalLM" if qk_norm else "LlamaForCausalLM"]}
    values["max_position_embeddings"] = layers.get("max_position_embeddings", context)
    if layers.get("head_dim") is None and layers.get("model_type") != "qwen3":
        values["head_dim"] = layers.count("hidden_size") // layers.count("num_attention_heads")
    values["layer_types"] = None  # a head's layers may slide even if they are Llama's; see below
    values["final_logit_softcapping"] = None  # drafts are greedy, and a cap keeps the logits' order
    model = read_config(values)
    layers.require_entries("layer_types", (FULL_LAYER, SLIDING_LAYER))
    sliding = tuple(layer_slides(layers, index, default=False) for index in range(len(model.layers)))
    window = layers.count("sliding_window") if any(sliding) else None
    windowed = tuple(
        layer.with_window(window if slides else None)
        for layer, slides in zip(model.layers, sliding, strict=True)
    )
    target_hidden = config.count("target_hidden_size", model.hidden)
    if target_hidden != target.hidden:
        raise EightfoldError(
            f"It was made for a hidden size of {target_hidden}, and the model's is {target.hidden}."
        )
    head_width = config.count("draft_vocab_size", model.vocabulary)
    if head_width > model.vocabulary:
        raise EightfoldError(f"draft_vocab_size ({head_width}) exceeds vocab_size ({model.vocabulary}).")
    model = replace(model, layers=windowed).for_context(context)
    return HeadConfig(model, head_width, sliding, _default_drafts(config), is_speculators(config))


def checked_taps(taps: list[int], target: ModelConfig) -> list[int]:
    """`taps` counts layers' inputs."""
    if len(taps) > _MAX_TAPS:
        raise EightfoldError(f"It reads {len(taps)} of the model's layers, and the limit is {_MAX_TAPS}.")
    if not taps or min(taps) < 0 or max(taps) > len(target.layers):
        raise EightfoldError(
            f"It reads the inputs of layers {taps}, but the model has {len(target.layers)} layers."
        )
    return taps


def is_unused(tensor_name: str) -> bool:
    """What only training needs."""
    return tensor_name == "t2d" or tensor_name.startswith("verifier_")


def _default_drafts(config: Fields) -> int | None:
    methods = Fields(config.get("speculators_config", {}), "speculators_config").get("proposal_methods")
    if not isinstance(methods, list) or not methods:
        return None
    first = Fields(methods[0], "proposal_methods")
    return first.count("speculative_tokens", 0, least=0) or None
